// The types of the API that ../openapi.json describes.

/**
 * @typedef {"fleet" | "instance"} Scope
 * @typedef {"enforce" | "shadow" | "off"} Mode
 * @typedef {Record<string, string>} Caller
 * @typedef {{name: string, limit: string, key: string[], mode: Mode, file_mode: Mode, scope: Scope,
 *   metered: boolean, description: string[]}} Policy
 * @typedef {{kind: string, scope: Scope, healthy: boolean, latency_ms: number, error: string | null}} Store
 * @typedef {{version: string, instance: string, role: "read" | "write", now: string, store: Store,
 *   policies: Policy[]}} Policies
 * @typedef {{policy: string, admitted: number[], refused: number[], shadow_refused: number[]}} Series
 * @typedef {{scope: Scope, step: number, end: string, since: string, policies: Series[]}} Traffic
 * @typedef {{caller: Caller, values: string[], count: number, share: number}} Ranked
 * @typedef {{scope: Scope, seconds: number,
 *   policies: {policy: string, refused: Ranked[], spending: Ranked[]}[]}} Callers
 * @typedef {{time: string, policy: string, caller: Caller | null, values: string[] | null, reason: string,
 *   status: number, retry_after: number | null, shadow: boolean}} Refusal
 * @typedef {{scope: Scope, refusals: Refusal[]}} Refusals
 * @typedef {{policy: string, caller: Caller, values?: string[], kind: "grant" | "override" | "ban" | "mode",
 *   amount?: number, limit?: string, mode?: Mode, since?: string | null, until: string | null,
 *   note: string | null}} Order
 * @typedef {{scope: Scope, orders: Order[], total: number, next: number | null}} Orders
 * @typedef {{policy: string, caller: Caller, values: string[], scope: Scope, mode: Mode, limit: string | null,
 *   limit_from: string | null, granted: number, used: number | null, remaining: number | null,
 *   reset: number | null, retry_after: number | null, banned: boolean, seen: boolean, orders: Order[],
 *   offences: number | null, has_block: boolean | null,
 *   refused: boolean, text: string}} Standing
 * @typedef {{scope: Scope, rows: {days: {day: string, used: number}[]}[], warnings: string[]}} Usage
 * @typedef {{policy: string, values: string[]}} Target
 * @typedef {{
 *   policies: Policies, traffic: Traffic, callers: Callers, refusals: Refusals, orders: Orders,
 *   why: {standings: Standing[]}, status: Standing, usage: Usage,
 * } & Record<Change, {message: string}>} Answers
 * @typedef {"ban" | "unban" | "grant" | "revoke-grants" | "override" | "lift-override" | "unblock" | "reset"
 *   | "ban-everywhere" | "unban-everywhere" | "mode" | "lift-mode"} Change
 */

/**
 * The caller on show. `policy` is that of the list in which it was picked.
 * @typedef {{values: string[], policy?: string, standings?: Standing[], error?: string,
 *   usage: Map<string, Usage>}} Search
 */

export {};
