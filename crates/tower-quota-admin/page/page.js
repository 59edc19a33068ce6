// The admin page. It polls the API that ../openapi.json describes, and draws `state`.
// Callers choose their own values, so nothing here parses text as HTML or puts a value in a URL.

import { callerSection, find } from "./caller.js";
import { sendChange } from "./changes.js";
import { byId, clickHandlers, update } from "./dom.js";
import { orderSection, refusalSection } from "./lists.js";
import { policySection } from "./policies.js";
import { poll, refresh, savedToken, signIn, takeTokenFromLink } from "./server.js";
import { state } from "./state.js";
import { alerts, summary } from "./summary.js";
import { isRange } from "./words.js";

export function draw() {
  const { policies } = state.answers;
  const isStale = state.failures.has("policies");
  byId("sign-in", HTMLElement).hidden = !state.signedOut;
  for (const id of ["board", "search", "pause"]) byId(id, HTMLElement).hidden = !policies;
  byId("board", HTMLElement).classList.toggle("stale", isStale);
  const pause = byId("pause", HTMLElement);
  pause.classList.toggle("stopped", state.paused || isStale);
  update(pause, [state.paused ? "Paused" : isStale ? "Offline" : "Live"]);
  const sections = {
    alerts: alerts(),
    summary: policies && summary(policies),
    caller: state.search && callerSection(state.search),
    policies: policies && policySection(policies),
    orders: policies && orderSection(),
    refusals: policies && refusalSection(),
  };
  for (const [id, children] of Object.entries(sections)) update(byId(id, HTMLElement), children ?? []);
}

/**
 * @param {string} id
 * @param {() => void} handler
 */
function onSubmit(id, handler) {
  byId(id, HTMLFormElement).addEventListener("submit", (event) => {
    event.preventDefault();
    handler();
  });
}

/** @param {PointerEvent} event */
function pointAtChart({ target, clientX }) {
  const chart = target instanceof Element ? target.closest("svg[data-policy]") : null;
  const before = state.pointer;
  state.pointer = undefined;
  if (chart instanceof SVGSVGElement) {
    const { left, width } = chart.getBoundingClientRect();
    const points = chart.viewBox.baseVal.width;
    const point = Math.max(0, Math.min(points - 1, Math.floor(((clientX - left) / width) * points)));
    state.pointer = { policy: chart.dataset.policy ?? "", point };
  }
  if (before?.point !== state.pointer?.point || before?.policy !== state.pointer?.policy) draw();
}

onSubmit("order", sendChange);
onSubmit("search", () => {
  const query = byId("query", HTMLInputElement).value.trim();
  // A value may have spaces in it, so only the next `NAME=` ends it.
  if (query) find(isRange(`ip=${query}`) ? [`ip=${query}`] : query.split(/\s+(?=[\w.-]+=)/));
});
onSubmit("sign-in", () => {
  const field = byId("token", HTMLInputElement);
  signIn(field.value.trim());
  field.value = "";
  refresh();
});
clickHandlers.set(byId("cancel", HTMLElement), () => byId("dialog", HTMLDialogElement).close());
clickHandlers.set(byId("pause", HTMLElement), () => {
  state.paused = !state.paused;
  refresh();
});
document.addEventListener("click", ({ target }) => {
  const pressed = target instanceof Element && target.closest("button");
  if (pressed) clickHandlers.get(pressed)?.();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    byId("query", HTMLInputElement).select();
  }
});
document.addEventListener("pointermove", pointAtChart);
document.addEventListener("pointerdown", pointAtChart);
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !state.paused && !state.signedOut) refresh();
});
addEventListener("hashchange", () => {
  takeTokenFromLink();
  refresh();
});

state.token = savedToken();
takeTokenFromLink();
poll();
