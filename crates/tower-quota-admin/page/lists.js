// The lists of orders and refusals.

import { banEverywhere, lift } from "./changes.js";
import { button, el, present, withAttributes } from "./dom.js";
import { badge, callerLink, expander, heading } from "./parts.js";
import { refresh } from "./server.js";
import { canWrite, now, state } from "./state.js";
import { duration, exact, fullName, value, visible } from "./words.js";

/** @import {Order, Refusal, Standing} from "./types.js" */

/** @param {Order} order */
function orderBadge({ kind, policy, amount = 0, limit, mode }) {
  if (kind === "ban") return badge(policy === "*" ? "Banned everywhere" : "Banned", "bad");
  if (kind === "mode") return badge(`Switched to ${mode}`, "warn");
  return badge(kind === "grant" ? `Granted ${exact(amount)}` : `Override ${limit}`, "info");
}

/**
 * @param {Order} order
 * @param {Standing} [standing] The caller on whose card it is.
 */
export function orderRow(order, standing) {
  const { kind, policy, since, until, note } = order;
  const isOfCaller = kind !== "mode" && policy !== "*";
  const values = order.values ?? standing?.values ?? [];
  let subject = kind === "mode" ? el("strong", policy) : value(fullName(order.caller));
  if (isOfCaller) subject = callerLink(fullName(order.caller), { policy, values });
  const facts = [
    isOfCaller && !standing && policy,
    since && `given ${duration((now() - Date.parse(since)) / 1000)} ago`,
    until ? `ends in ${duration((Date.parse(until) - now()) / 1000)}` : "until lifted",
  ];
  return el(
    "li.row",
    el(
      "div",
      el("div.wrap", orderBadge(order), !(standing && isOfCaller) && subject),
      el("p.muted", present(facts).join(" · ")),
      note && el("p.muted", el("q", el("bdi", visible(note)))),
    ),
    canWrite() && button("Lift", () => lift(order, values)),
  );
}

export function orderSection() {
  const { orders, total, next, scope } = state.answers.orders ?? { orders: [], total: 0 };
  const pages = state.orderPages;
  const showsAll = state.expanded.has("orders") || orders.length <= 5;
  /** @param {number[]} to */
  const turn = (to) => () => {
    state.orderPages = to;
    refresh();
  };
  const controls = present([
    orders.length > 5 && expander("orders", `Show more of ${exact(total)}`),
    pages.length > 1 && button("Previous page", turn(pages.slice(0, -1)), "link"),
    showsAll && typeof next === "number" && button("Next page", turn([...pages, next]), "link"),
  ]);
  return [
    heading("Orders", scope, canWrite() && button("Ban everywhere", () => banEverywhere(""), "risky")),
    el(
      "ul.card.list",
      ...orders.slice(0, showsAll ? undefined : 5).map((order) => orderRow(order)),
      total === 0 && el("li.muted", scope ? "No ban, grant, override or switch is in force." : "Not known."),
      controls.length > 0 && el("li.row", ...controls),
    ),
  ];
}

export function refusalSection() {
  const { refusals = [], scope } = state.answers.refusals ?? {};
  // One line for each caller and reason, so that one noisy caller does not hide the rest.
  /** @type {Map<string, Refusal & {times: number}>} */
  const groups = new Map();
  for (const refusal of refusals) {
    const key = JSON.stringify([refusal.policy, refusal.values, refusal.reason, refusal.shadow]);
    const group = groups.get(key) ?? { ...refusal, times: 0 };
    group.times += 1;
    groups.set(key, group);
  }
  const shown = [...groups.values()].slice(0, state.expanded.has("refusals") ? undefined : 7);
  const rows = shown.map(({ time, policy, caller, values, reason, status, retry_after, shadow, times }) => {
    const facts = [
      policy === "*" ? "everywhere" : policy,
      reason,
      retry_after !== null && `retry in ${duration(retry_after)}`,
    ];
    const age = now() - Date.parse(time);
    return el(
      "li",
      el(
        "div.row",
        caller && values ? callerLink(fullName(caller), { policy, values }) : el("span", "No key"),
        el(
          "div.wrap",
          times > 1 && el("span.muted", `×${times}`),
          shadow ? badge("shadow", "warn") : badge(`${status}`, "bad"),
        ),
      ),
      el(
        "div.row.muted",
        el("p", present(facts).join(" · ")),
        withAttributes(el("time", `${duration(age / 1000)} ago`), { datetime: time, title: time }),
      ),
    );
  });
  return [
    heading("Latest refusals", scope),
    el(
      "ul.card.list",
      ...rows,
      rows.length === 0 && el("li.muted", scope ? "None so far." : "Not known."),
      groups.size > 7 && el("li", expander("refusals", `Show all ${groups.size}`)),
    ),
  ];
}
