// What the page knows and shows.

/** @import {Answers, Search} from "./types.js" */

export const state = {
  token: "",
  signedOut: false,
  paused: false,
  /** Counts refreshes, so that a late answer does not replace a newer one. */
  round: 0,
  /** @type {Partial<Answers>} */
  answers: {},
  /** @type {Map<string, string>} Why each read that is failing failed. */
  failures: new Map(),
  /** @type {Set<string>} The lists that are shown in full. */
  expanded: new Set(),
  /** @type {string[]} The instance that answered each of the last polls. */
  recentInstances: [],
  /** @type {number[]} The offset of each page of orders up to the one on show. */
  orderPages: [0],
  /** @type {Search | undefined} */
  search: undefined,
  /** @type {{policy: string, point: number} | undefined} */
  pointer: undefined,
};

export const canWrite = () => state.answers.policies?.role === "write";
/** The server's time, since the clock of this device may be wrong. */
export const now = () => Date.parse(state.answers.policies?.now ?? "");
