// Words and numbers.

import { el } from "./dom.js";

/** @import {Caller} from "./types.js" */

export const exact = new Intl.NumberFormat("en").format;
export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
/** @param {number} number */
export const count = (number) => (number < 100_000 ? exact(number) : compact(number));
/** @param {number[]} numbers */
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
/** @param {string | number} time */
export const clock = (time) => new Date(time).toISOString().slice(11, 19);
/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {number} share */
export function percent(share) {
  if (share > 0 && share < 0.01) return "<1%";
  if (share > 0.99 && share < 1) return ">99%";
  return `${Math.round(share * 100)}%`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 90) return `${Math.max(0, Math.round(seconds))}\u00a0s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)}\u00a0min`;
  if (seconds < 48 * 3600) return `${Math.round(seconds / 3600)}\u00a0h`;
  return `${Math.round(seconds / 86_400)}\u00a0days`;
}

/**
 * Spells out invisible characters, with which one caller could pass for another.
 * @param {string} text
 */
export const visible = (text) =>
  text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (c) => `\\u{${c.codePointAt(0)?.toString(16)}}`);

/** @param {string} text */
export const value = (text) => el("bdi.value", visible(text));

/** @param {Caller} caller */
const pairs = (caller) => Object.entries(caller).map(([name, text]) => `${name}=${text}`);
/** @param {Caller} caller */
export const fullName = (caller) => pairs(caller).join(" ") || "all callers";
/** @param {Caller} caller */
export const shortName = (caller) => Object.values(caller).join(" ") || "all callers";

/** @param {string} pair */
export const isRange = (pair) => /^ip=(\d+(\.\d+){3}|[\da-f]*:[\da-f:]+)\/\d+$/i.test(pair);

/**
 * The /24 or /48 around an address.
 * @param {string} address
 */
export function rangeOf(address) {
  const v4 = /^(\d+\.\d+\.\d+)\.\d+$/.exec(address);
  if (v4) return `${v4[1]}.0/24`;
  const v6 = /^([\da-f]*:[\da-f:]+)(?:\/(\d+))?$/.exec(address);
  if (!v6 || Number(v6[2] ?? 128) <= 48) return undefined;
  const [head, tail = []] = v6[1].split("::").map((half) => half.split(":").filter(Boolean));
  const zeros = Array(Math.max(0, 8 - head.length - tail.length)).fill("0");
  return `${[...head, ...zeros, ...tail].slice(0, 3).join(":")}::/48`;
}
