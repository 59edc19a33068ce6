// Parts that several sections use.

import { find } from "./caller.js";
import { button, el, withAttributes } from "./dom.js";
import { draw } from "./page.js";
import { state } from "./state.js";
import { value, visible } from "./words.js";

/** @import {Child} from "./dom.js" */
/** @import {Scope, Target} from "./types.js" */

/**
 * @param {string} text
 * @param {"" | "good" | "info" | "warn" | "bad"} tone
 */
export const badge = (text, tone = "") => el(`span.badge.${tone}`, text);

/** @param {Scope} scope */
export const scopeTag = (scope) => el("span.scope", scope === "fleet" ? "whole fleet" : "this instance");

/**
 * @param {string} title
 * @param {Scope | undefined} scope
 * @param {Child} [aside]
 */
export const heading = (title, scope, aside) =>
  el("div.row.heading", el("div.wrap", el("h2", title), scope && scopeTag(scope)), aside);

/**
 * @param {number} share
 * @param {string} label
 */
export const bar = (share, label, classes = "") =>
  withAttributes(el(`progress.${classes}`), { value: share || 0, "aria-label": label });

/**
 * @param {string} label
 * @param {string} text
 */
export const figure = (label, text, classes = "") => el(`div.${classes}`, el("dt.key", label), el("dd", text));

/**
 * @param {string} name
 * @param {Target} target
 */
export function callerLink(name, { policy, values }) {
  const link = button(value(name), () => find(values, policy), "link");
  return withAttributes(link, { title: visible(name) });
}

/**
 * @param {string} list
 * @param {string} more
 */
export function expander(list, more) {
  const toggle = () => {
    if (!state.expanded.delete(list)) state.expanded.add(list);
    draw();
  };
  return button(state.expanded.has(list) ? "Show fewer" : more, toggle, "link");
}

/**
 * A chart in which each of `width` points is one unit wide, and the height is 100.
 * @param {number} width
 * @param {string} label
 * @param {Child[]} paths
 */
export function plot(width, label, paths) {
  const attributes = { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", role: "img", "aria-label": label };
  return withAttributes(el("svg", ...paths), attributes);
}

/**
 * @param {string} classes
 * @param {string} d
 */
export const path = (classes, d) => withAttributes(el(`path.${classes}`), { d });

/**
 * A count above zero is always high enough to see.
 * @param {number} number
 * @param {number} top
 */
export const yOf = (number, top) => (number > 0 ? 100 - Math.max(2, (100 * number) / top) : 100).toFixed(1);
