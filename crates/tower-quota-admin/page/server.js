// Talking to the server.

import { readCaller } from "./caller.js";
import { byId } from "./dom.js";
import { draw } from "./page.js";
import { state } from "./state.js";
import { messageOf } from "./words.js";

/** @import {Answers} from "./types.js" */

const POLL_MS = 2_000;
/** The orders and a caller's usage come from the store, so they are read less often. */
const POLLS_PER_SLOW_READ = 5;
const TIMEOUT_MS = 10_000;
const TOKEN_KEY = `tower-quota token ${location.pathname}`;

export class NoAnswer extends Error {}

/**
 * @template {keyof Answers} Name
 * @param {Name} name
 * @param {object} [body] Makes the request a POST.
 * @returns {Promise<Answers[Name]>}
 */
export async function api(name, body) {
  const { token } = state;
  const headers = new Headers(token ? { authorization: `Bearer ${token}` } : {});
  if (body) headers.set("content-type", "application/json");
  const query = name === "orders" ? `?offset=${state.orderPages.at(-1)}` : "";
  const response = await fetch(`api/${name}${query}`, {
    method: body ? "POST" : "GET",
    headers,
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => {
    throw new NoAnswer("The server does not answer.");
  });
  if (response.status === 401 && token === state.token && !state.signedOut) {
    signOut(token && "That token was not accepted.");
  }
  const answer = await response.json().catch(() => undefined);
  if (response.ok && answer) return answer;
  throw new Error(answer?.error ?? `The server answered ${response.status}, and not in JSON.`);
}

/** Reads everything on show. Each part is drawn as it arrives, so a slow store does not hold up the charts. */
export async function refresh(withSlowReads = true) {
  const round = ++state.round;
  /** @param {"policies" | "traffic" | "callers" | "refusals" | "orders"} name */
  const read = async (name) => {
    try {
      const answer = await api(name);
      if (round !== state.round) return;
      Object.assign(state.answers, { [name]: answer });
      state.failures.delete(name);
      if ("instance" in answer) state.recentInstances = [...state.recentInstances.slice(-9), answer.instance];
    } catch (error) {
      if (round === state.round) state.failures.set(name, messageOf(error));
    }
    draw();
  };
  const reads = [read("traffic"), read("callers"), read("refusals"), read("policies")];
  if (withSlowReads || !state.answers.orders) reads.push(read("orders"));
  if (state.search) reads.push(readCaller(state.search, withSlowReads).then(draw));
  await Promise.all(reads);
}

export async function poll(number = 0) {
  try {
    if (!state.signedOut && !state.paused && !document.hidden) await refresh(number % POLLS_PER_SLOW_READ === 0);
  } finally {
    setTimeout(() => poll(number + 1), POLL_MS);
  }
}

/**
 * Saves the token if one is given, and returns the saved one. A browser may forbid storage.
 * @param {string} [token]
 */
export function savedToken(token) {
  try {
    if (token !== undefined) sessionStorage.setItem(TOKEN_KEY, token);
    return sessionStorage.getItem(TOKEN_KEY) ?? "";
  } catch {
    return token ?? "";
  }
}

/** @param {string} token */
export function signIn(token) {
  if (/[^ -~]/.test(token)) signOut("That token was not accepted.");
  else Object.assign(state, { token: savedToken(token), signedOut: false });
}

/** @param {string} why */
export function signOut(why) {
  Object.assign(state, { token: savedToken(""), signedOut: true, answers: {}, search: undefined });
  state.round += 1;
  state.failures.clear();
  document.title = "tower-quota";
  byId("dialog", HTMLDialogElement).close();
  byId("sign-in-error", HTMLElement).textContent = why;
  draw();
}

/** Takes the token out of the address, where it would be copied along with the link. */
export function takeTokenFromLink() {
  const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  if (token === null) return;
  history.replaceState(null, "", location.pathname + location.search);
  signIn(token);
}
