// The admin page. It polls the API that ../openapi.json describes, and draws `state`.
// Callers choose their own values, so nothing here parses text as HTML or puts a value in a URL.

// The API's types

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

// State

/**
 * The caller on show. `policy` is that of the list in which it was picked.
 * @typedef {{values: string[], policy?: string, standings?: Standing[], error?: string,
 *   usage: Map<string, Usage>}} Search
 */

const POLL_MS = 2_000;
/** The orders and a caller's usage come from the store, so they are read less often. */
const POLLS_PER_SLOW_READ = 5;
const TIMEOUT_MS = 10_000;
const TOKEN_KEY = `tower-quota token ${location.pathname}`;
const DAY_MS = 86_400_000;

const state = {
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

const canWrite = () => state.answers.policies?.role === "write";
/** The server's time, since the clock of this device may be wrong. */
const now = () => Date.parse(state.answers.policies?.now ?? "");

// Building and updating the DOM

/** @typedef {Node | string | false | null | undefined} Child */

/** @type {WeakMap<Node, (() => void) | undefined>} */
const clickHandlers = new WeakMap();

/**
 * @param {string} selector A tag and its classes, such as `p.muted`.
 * @param {...Child} children
 * @returns {Element}
 */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const isSvg = tag === "svg" || tag === "path";
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  node.append(...present(children));
  return node;
}

/** @param {Child[]} children */
const present = (children) => children.flatMap((child) => (child ? [child] : []));

/**
 * @param {Element} node
 * @param {Record<string, string | number>} attributes
 */
function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  return node;
}

/**
 * @param {Child} label
 * @param {() => void} onClick
 */
function button(label, onClick, classes = "") {
  const node = withAttributes(el(`button.${classes}`, label), { type: "button" });
  clickHandlers.set(node, onClick);
  return node;
}

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 */
function byId(id, type) {
  const node = document.getElementById(id);
  if (!(node instanceof type)) throw new Error(`The page has no #${id}.`);
  return node;
}

/**
 * Gives `parent` these children. Nodes are reused, so that focus and selected text survive a poll.
 * @param {Element} parent
 * @param {Child[]} children
 */
function update(parent, children) {
  const wanted = present(children).map((child) => (typeof child === "string" ? new Text(child) : child));
  for (const [index, next] of wanted.entries()) {
    const old = parent.childNodes[index];
    if (!old) {
      parent.append(next);
    } else if (old.nodeName !== next.nodeName) {
      old.replaceWith(next);
    } else if (old instanceof Element && next instanceof Element) {
      for (const name of old.getAttributeNames()) {
        if (name !== "open" && !next.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of next.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      clickHandlers.set(old, clickHandlers.get(next));
      update(old, [...next.childNodes]);
    } else if (old.nodeValue !== next.nodeValue) {
      old.nodeValue = next.nodeValue;
    }
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

// Words and numbers

const exact = new Intl.NumberFormat("en").format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
/** @param {number} number */
const count = (number) => (number < 100_000 ? exact(number) : compact(number));
/** @param {number[]} numbers */
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
/** @param {string | number} time */
const clock = (time) => new Date(time).toISOString().slice(11, 19);
/** @param {unknown} error */
const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {number} share */
function percent(share) {
  if (share > 0 && share < 0.01) return "<1%";
  if (share > 0.99 && share < 1) return ">99%";
  return `${Math.round(share * 100)}%`;
}

/** @param {number} seconds */
function duration(seconds) {
  if (seconds < 90) return `${Math.max(0, Math.round(seconds))}\u00a0s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)}\u00a0min`;
  if (seconds < 48 * 3600) return `${Math.round(seconds / 3600)}\u00a0h`;
  return `${Math.round(seconds / 86_400)}\u00a0days`;
}

/**
 * Spells out invisible characters, with which one caller could pass for another.
 * @param {string} text
 */
const visible = (text) => text.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (c) => `\\u{${c.codePointAt(0)?.toString(16)}}`);

/** @param {string} text */
const value = (text) => el("bdi.value", visible(text));

/** @param {Caller} caller */
const pairs = (caller) => Object.entries(caller).map(([name, text]) => `${name}=${text}`);
/** @param {Caller} caller */
const fullName = (caller) => pairs(caller).join(" ") || "all callers";
/** @param {Caller} caller */
const shortName = (caller) => Object.values(caller).join(" ") || "all callers";

/** @param {string} pair */
const isRange = (pair) => /^ip=(\d+(\.\d+){3}|[\da-f]*:[\da-f:]+)\/\d+$/i.test(pair);

/**
 * The /24 or /48 around an address.
 * @param {string} address
 */
function rangeOf(address) {
  const v4 = /^(\d+\.\d+\.\d+)\.\d+$/.exec(address);
  if (v4) return `${v4[1]}.0/24`;
  const v6 = /^([\da-f]*:[\da-f:]+)(?:\/(\d+))?$/.exec(address);
  if (!v6 || Number(v6[2] ?? 128) <= 48) return undefined;
  const [head, tail = []] = v6[1].split("::").map((half) => half.split(":").filter(Boolean));
  const zeros = Array(Math.max(0, 8 - head.length - tail.length)).fill("0");
  return `${[...head, ...zeros, ...tail].slice(0, 3).join(":")}::/48`;
}

// Parts that several sections use

/**
 * @param {string} text
 * @param {"" | "good" | "info" | "warn" | "bad"} tone
 */
const badge = (text, tone = "") => el(`span.badge.${tone}`, text);

/** @param {Scope} scope */
const scopeTag = (scope) => el("span.scope", scope === "fleet" ? "whole fleet" : "this instance");

/**
 * @param {string} title
 * @param {Scope | undefined} scope
 * @param {Child} [aside]
 */
const heading = (title, scope, aside) =>
  el("div.row.heading", el("div.wrap", el("h2", title), scope && scopeTag(scope)), aside);

/**
 * @param {number} share
 * @param {string} label
 */
const bar = (share, label, classes = "") =>
  withAttributes(el(`progress.${classes}`), { value: share || 0, "aria-label": label });

/**
 * @param {string} label
 * @param {string} text
 */
const figure = (label, text, classes = "") => el(`div.${classes}`, el("dt.key", label), el("dd", text));

/**
 * @param {string} name
 * @param {Target} target
 */
function callerLink(name, { policy, values }) {
  const link = button(value(name), () => find(values, policy), "link");
  return withAttributes(link, { title: visible(name) });
}

/**
 * @param {string} list
 * @param {string} more
 */
function expander(list, more) {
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
function plot(width, label, paths) {
  const attributes = { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", role: "img", "aria-label": label };
  return withAttributes(el("svg", ...paths), attributes);
}

/**
 * @param {string} classes
 * @param {string} d
 */
const path = (classes, d) => withAttributes(el(`path.${classes}`), { d });

/**
 * A count above zero is always high enough to see.
 * @param {number} number
 * @param {number} top
 */
const yOf = (number, top) => (number > 0 ? 100 - Math.max(2, (100 * number) / top) : 100).toFixed(1);

// The summary

/** @param {string} policy */
function lastMinute(policy) {
  const { traffic } = state.answers;
  const series = traffic?.policies.find((each) => each.policy === policy);
  /** @param {number[]} points */
  const total = (points = []) => sum(points.slice(-60 / (traffic?.step ?? 60)));
  const [admitted, refused] = [total(series?.admitted), total(series?.refused)];
  return { policy, admitted, refused, shadow: total(series?.shadow_refused), share: refused / (admitted + refused) };
}

/** @param {Policies} policies */
function summary({ policies, store, instance, version }) {
  const minutes = policies.map(({ name }) => lastMinute(name));
  const [worst, ...others] = minutes.filter(({ refused }) => refused > 0).sort((a, b) => b.refused - a.refused);
  document.title = worst ? `${percent(worst.share)} refused by ${worst.policy} · tower-quota` : "tower-quota";

  // A ban everywhere belongs to no policy, so its refusals are in no chart.
  const bansRefuse = state.answers.refusals?.refusals.some(
    ({ policy, time }) => policy === "*" && now() - Date.parse(time) < 60_000,
  );
  let headline = el(
    "h1",
    `No ${minutes.some(({ admitted }) => admitted) ? "refusals" : "requests"} in the last minute`,
  );
  if (worst) {
    const share = el("em", `refused ${percent(worst.share)}`);
    headline = el("h1", `${worst.policy} `, share, " of its requests in the last minute");
  } else if (bansRefuse) {
    headline = el("h1", "Only bans refused requests in the last minute");
  } else if (!state.answers.traffic) {
    headline = el("h1", "Traffic is not known");
  }
  const storeName = `${store.kind[0].toUpperCase()}${store.kind.slice(1)} store`;
  const latency = store.latency_ms < 1 ? "<1" : Math.round(store.latency_ms);
  const switched = policies.filter(({ mode, file_mode }) => mode !== file_mode);
  const [culprit] = state.answers.callers?.policies.find(({ policy }) => policy === worst?.policy)?.refused ?? [];
  /**
   * @param {string} label
   * @param {string} id
   */
  const jump = (label, id) => button(label, () => byId(id, HTMLElement).scrollIntoView(), "link.jump");
  return [
    headline,
    el(
      "p.wrap",
      culprit && el("span", `${percent(culprit.share)} of those were from`),
      culprit && callerLink(fullName(culprit.caller), { policy: worst.policy, values: culprit.values }),
      state.answers.traffic && scopeTag(state.answers.traffic.scope),
    ),
    el(
      "p.wrap",
      ...others.map(({ policy, share }) => badge(`${policy} refused ${percent(share)}`, "bad")),
      worst && bansRefuse && badge("Bans refused requests too", "bad"),
      ...switched.map(({ name, mode }) => badge(`${name} is switched to ${mode}`, "warn")),
      store.healthy ? badge(`${storeName} is up · ${latency} ms`, "good") : badge(`${storeName} is down`, "bad"),
      !canWrite() && badge("Read-only", "info"),
      el("span.muted", "Instance ", value(instance)),
      el("span.muted", "Policies ", value(version)),
      jump(`Orders (${exact(state.answers.orders?.total ?? 0)})`, "orders"),
      jump("Refusals", "refusals"),
      state.token && button("Sign out", () => signOut(""), "link"),
    ),
  ];
}

function alerts() {
  const { policies } = state.answers;
  if (state.failures.has("policies")) {
    const age = policies ? ` These figures are from ${clock(policies.now)} UTC.` : "";
    return [el("p.notice.bad", `${state.failures.get("policies")}${age}`)];
  }
  const instances = [...new Set(state.recentInstances)].sort();
  return [
    policies?.store.healthy === false && el("p.notice.bad", `The store is down: ${policies.store.error}`),
    ...[...state.failures].map(([name, why]) => el("p.notice.warn", `The ${name} could not be read: ${why}`)),
    instances.length > 1 &&
      el("p.notice.warn", `Several instances have answered (${instances.join(", ")}), so the charts may jump.`),
  ];
}

// Policies

/**
 * @param {Traffic} traffic
 * @param {Series} series
 */
function trafficChart({ step, end, since }, { policy, admitted, refused, shadow_refused: shadow }) {
  const width = admitted.length;
  const totals = admitted.map((number, point) => number + refused[point]);
  const top = Math.max(...totals, ...shadow);
  /** @param {number[]} points */
  const steps = (points) => points.map((number, point) => `V${yOf(number, top)}H${point + 1}`).join("");
  /** @param {number} number */
  const rate = (number) => `${compact(number / step)}/s`;
  const start = Date.parse(end) - width * step * 1000;
  const uncounted = Math.min(width, Math.floor((Date.parse(since) - start) / step / 1000));
  const point = state.pointer?.policy === policy ? state.pointer.point : undefined;

  let caption = `Peak ${rate(top)}${uncounted > 0 ? ` · counting since ${clock(since)} UTC` : ""}`;
  if (point !== undefined && point >= uncounted) {
    const refusals = shadow[point] ? `${rate(shadow[point])} in shadow` : `${rate(refused[point])} refused`;
    caption = `${clock(start + point * step * 1000)} UTC · ${rate(admitted[point])} admitted · ${refusals}`;
  }
  const span = duration(width * step);
  const chart = plot(width, `${exact(sum(admitted))} admitted and ${exact(sum(refused))} refused in ${span}`, [
    path("unknown", `M0 0H${Math.max(0, uncounted)}V100H0Z`),
    path("admitted", `M0 100${steps(totals)}V100Z`),
    path("refused", `M0 100${steps(refused)}V100Z`),
    shadow.some(Boolean) && path("shadow", `M0 ${yOf(shadow[0], top)}${steps(shadow)}`),
    point !== undefined && path("cursor", `M${point + 0.5} 0V100`),
  ]);
  return el(
    "figure.chart",
    el("div.row", caption),
    withAttributes(chart, { "data-policy": policy }),
    el("div.row", el("span", `${span} ago`), el("span", "now")),
  );
}

/**
 * @param {string} title
 * @param {string} policy
 * @param {Ranked[]} callers
 */
function ranking(title, policy, callers, classes = "") {
  const rows = callers.slice(0, state.expanded.has(`policy ${policy}`) ? undefined : 3).map((each) => {
    const link = callerLink(shortName(each.caller), { policy, values: each.values });
    return el("li", el("div.row", link, el("span.muted", count(each.count))), bar(each.share, "Share of the total"));
  });
  return rows.length > 0 && el(`div.${classes}`, el("h4", title), el("ul", ...rows));
}

/**
 * Points out a range that has many of the top callers: one who rotates addresses is small in each.
 * @param {Ranked[]} callers
 */
function crowdedRange(callers) {
  const addresses = [...new Set(callers.map(({ caller }) => caller.ip ?? ""))];
  const ranges = addresses.flatMap((address) => rangeOf(address) ?? []);
  const sizes = ranges.map((range) => ranges.filter((other) => other === range).length);
  const size = Math.max(...sizes);
  if (size < 5) return undefined;
  const range = ranges[sizes.indexOf(size)];
  const isBanned = state.answers.orders?.orders.some((order) => order.policy === "*" && order.caller.ip === range);
  return el(
    "div.row.notice.warn.range",
    el("p", `${size} of the top addresses are in `, value(range), isBanned ? ", which is banned." : "."),
    canWrite() && !isBanned && button("Ban range", () => banEverywhere(`ip=${range}`)),
  );
}

/** @param {Policy} policy */
function policyCard(policy) {
  const { name, mode } = policy;
  const { traffic, callers } = state.answers;
  const series = traffic?.policies.find((each) => each.policy === name);
  const lists = policy.key.length > 0 ? callers?.policies.find((each) => each.policy === name) : undefined;
  const { refused = [], spending = [] } = lists ?? {};
  const minute = lastMinute(name);
  const period = duration(callers?.seconds ?? 0);
  const key = policy.key.length > 0 ? `per ${policy.key.join(" and ")}` : "for all callers together";
  const counted = policy.scope === "fleet" ? "across the fleet" : "on each instance";
  const card = el(
    `article.card.${minute.refused > 0 ? "refusing" : ""}`,
    el(
      "div.row",
      el(
        "div",
        el("div.wrap", el("h3", name), badge(mode, mode === "enforce" ? "" : "warn")),
        el("p.muted", `${policy.limit} ${key}, ${counted}`),
      ),
      canWrite() && button("Switch", () => switchMode(policy)),
    ),
    el(
      "dl.figures",
      figure("Admitted / min", count(minute.admitted)),
      figure("Refused / min", count(minute.refused), minute.refused > 0 ? "refused.some" : "refused"),
      (mode === "shadow" || series?.shadow_refused.some(Boolean)) &&
        figure("Would refuse", count(minute.shadow), "shadow"),
    ),
    traffic && series && trafficChart(traffic, series),
    refused.length + spending.length > 0 &&
      el(
        "div.ranks",
        mode === "shadow"
          ? ranking(`Would refuse most, ${period}`, name, refused, "shadowed")
          : ranking(`Refused most, ${period}`, name, refused, "refused"),
        ranking(`Spending most, ${period}`, name, spending),
      ),
    crowdedRange([...refused, ...spending]),
    el(
      "div.foot",
      el("details", el("summary", "What it does"), ...policy.description.map((line) => el("p", line))),
      Math.max(refused.length, spending.length) > 3 && expander(`policy ${name}`, "More callers"),
    ),
  );
  return withAttributes(card, { "aria-label": name });
}

/** @param {Policies} policies */
const policySection = ({ policies }) => [
  heading("Traffic by policy", state.answers.traffic?.scope),
  policies.length > 0 ? el("div.grid", ...policies.map(policyCard)) : el("p.card.muted", "There are no policies."),
];

// Orders and refusals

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
function orderRow(order, standing) {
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

function orderSection() {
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

function refusalSection() {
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

// One caller

/** @type {Record<string, string>} */
const LIMIT_SOURCES = {
  policy: "the policy",
  plan: "its plan",
  overrides: "the file's overrides",
  app: "the app",
  override: "an override",
};

/**
 * @param {Standing} standing
 * @returns {[text: string, tone: "" | "good" | "warn" | "bad"]}
 */
function verdict({ banned, limit, retry_after, mode, seen, refused }) {
  if (refused && banned) return ["Banned", "bad"];
  if (refused && limit === "blocked") return ["Blocked", "bad"];
  if (mode === "off") return ["Policy is off", "warn"];
  if (mode === "shadow" && (retry_after !== null || banned || limit === "blocked")) return ["Would be refused", "warn"];
  if (retry_after !== null) return [`Refused for ${duration(retry_after)}`, "bad"];
  if (limit === null) return ["Plan not known", ""];
  return seen ? ["Admitted", "good"] : ["Not seen lately", ""];
}

/** @param {Usage} usage */
function usageChart({ rows, warnings }) {
  const used = new Map(rows[0]?.days.map(({ day, used }) => [day, used]));
  // The policy's time zone may be a day ahead of UTC.
  const last = Math.max(now(), ...[...used.keys()].map(Date.parse));
  const days = Array.from({ length: 30 }, (_, index) =>
    new Date(last - (29 - index) * DAY_MS).toISOString().slice(0, 10),
  );
  const amounts = days.map((day) => used.get(day) ?? 0);
  const top = Math.max(...amounts);
  const bars = amounts.map((amount, index) => `M${index + 0.1} 100V${yOf(amount, top)}h.8V100Z`);
  const lines = [...used].reverse().map(([day, amount]) => `${day}: ${exact(amount)}`);
  return el(
    "figure.chart.days",
    el("div.row", `Usage by day · peak ${count(top)} · total ${count(sum(amounts))}`),
    plot(days.length, "Usage by day", [path("admitted", bars.join(""))]),
    el("div.row", el("span", days[0]), el("span", days[29])),
    lines.length > 0 && el("details", el("summary", "Each day"), el("pre", lines.join("\n"))),
    ...warnings.map((warning) => el("p.notice.warn", warning)),
  );
}

/**
 * @param {Standing} standing
 * @param {Usage | undefined} usage
 */
function standingCard(standing, usage) {
  const { policy, used, remaining, reset, limit, limit_from, granted } = standing;
  const [text, tone] = verdict(standing);
  const facts = [
    limit && `Limit ${limit}${limit_from ? `, from ${LIMIT_SOURCES[limit_from] ?? limit_from}` : ""}`,
    granted > 0 && `${exact(granted)} granted`,
  ];
  const card = el(
    `article.card.${tone === "bad" ? "refusing" : ""}`,
    el(
      "div",
      el("div.row", el("h3", policy === "*" ? "Everywhere" : policy), badge(text, tone)),
      el("p.wrap.muted", value(fullName(standing.caller)), scopeTag(standing.scope)),
    ),
    el(
      "dl.figures.plain",
      used !== null && figure("Used", count(used)),
      remaining !== null && figure("Left", count(remaining)),
      reset !== null && reset > 0 && figure("Resets in", duration(reset)),
    ),
    used !== null && remaining !== null && bar(used / (used + remaining), "Used", tone === "bad" ? "refused" : ""),
    el("p.limit", present(facts).join(" · ")),
    standing.orders.length > 0 && el("ul.list", ...standing.orders.map((order) => orderRow(order, standing))),
    usage && usageChart(usage),
    el("details", el("summary", "In words"), el("pre", standing.text.split("\n").map(visible).join("\n"))),
    canWrite() &&
      policy !== "*" &&
      el(
        "div.wrap.actions",
        button("Grant", () => grant(standing)),
        button("Override", () => override(standing)),
        button("Reset", () => resetSpending(standing)),
        !standing.banned && button("Ban", () => ban(standing), "risky"),
        standing.retry_after !== null && button("Unblock", () => unblock(standing)),
      ),
  );
  return withAttributes(card, { "aria-label": policy });
}

/** @param {Search} search */
function callerSection({ values, standings, error, usage }) {
  const close = () => {
    state.search = undefined;
    byId("query", HTMLInputElement).value = "";
    draw();
  };
  const names = [...new Set(state.answers.policies?.policies.flatMap(({ key }) => key))].join(", ");
  const whyNone = values.some(isRange)
    ? "This is a range. Search for one of its addresses to see the limits and bans on it."
    : `No policy has a key made of these values. The keys use: ${names}.`;
  const controls = el(
    "div.wrap",
    canWrite() && standings?.length === 0 && button("Ban everywhere", () => banEverywhere(values[0]), "risky"),
    button("Close", close),
  );
  return [
    el("div.row.heading", el("h2", value(values.join(" ") || "all callers")), controls),
    error && el("p.notice.bad", error),
    !error && !standings && el("p.muted", "Looking…"),
    standings?.length === 0 && el("p", whyNone),
    standings && el("div.grid", ...standings.map((each) => standingCard(each, usage.get(usageKey(each))))),
  ];
}

/** @param {Target} target */
const usageKey = ({ policy, values }) => JSON.stringify([policy, values]);

/**
 * @param {string[]} values
 * @param {string} [policy]
 */
async function find(values, policy) {
  const search = { values, policy, usage: new Map() };
  state.search = search;
  byId("query", HTMLInputElement).value = values.join(" ");
  draw();
  byId("caller", HTMLElement).focus({ preventScroll: true });
  byId("caller", HTMLElement).scrollIntoView();
  await readCaller(search, true);
  draw();
}

/**
 * @param {Search} search
 * @param {boolean} withUsage
 */
async function readCaller(search, withUsage) {
  const { values, policy } = search;
  try {
    // A range can be banned, but it has no standing.
    const isCaller = values.length > 0 && !values.some(isRange);
    const { standings } = isCaller ? await api("why", { values }) : { standings: [] };
    if (policy && policy !== "*" && !standings.some((each) => each.policy === policy)) {
      standings.unshift(await api("status", { policy, values }));
    }
    // The cards keep their places while they are on show, so that no button moves under a finger.
    const before = search.standings?.map(usageKey) ?? [];
    search.standings = standings.sort((a, b) => before.indexOf(usageKey(a)) - before.indexOf(usageKey(b)));
    for (const each of withUsage ? standings : []) {
      if (state.answers.policies?.policies.some(({ name, metered }) => metered && name === each.policy)) {
        search.usage.set(usageKey(each), await api("usage", targetOf(each)));
      }
    }
    search.error = undefined;
  } catch (error) {
    search.error = messageOf(error);
  }
}

// Changes, each behind a confirmation

/** @typedef {(fields: Record<string, string>) => [Change, object]} Submit */

/** @type {Submit | undefined} */
let submitDialog;

/**
 * @param {{title: Child[], effect: string, fields?: Child[], verb: string, isRisky?: boolean}} dialog
 * @param {Submit} submit Makes the request from the fields that are not empty.
 */
function confirmChange({ title, effect, fields = [], verb, isRisky }, submit) {
  const isFleet = state.answers.policies?.store.scope === "fleet";
  const reach = el("p.muted", isFleet ? "This applies to the whole fleet." : "This applies to this instance only.");
  byId("dialog-title", HTMLElement).replaceChildren(...present(title));
  byId("dialog-body", HTMLElement).replaceChildren(el("p", effect), ...present(fields), reach);
  byId("dialog-error", HTMLElement).textContent = "";
  const confirm = byId("confirm", HTMLButtonElement);
  confirm.textContent = verb;
  confirm.className = isRisky ? "danger" : "primary";
  submitDialog = submit;
  byId("dialog", HTMLDialogElement).showModal();
}

/**
 * @param {string} label
 * @param {Record<string, string | number>} attributes
 */
const inputField = (label, attributes) =>
  el("label", label, withAttributes(el("input"), { autocomplete: "off", autocapitalize: "off", ...attributes }));

/**
 * @param {string} label
 * @param {string} name
 * @param {string[][]} options The value and the text of each. The first is chosen.
 */
function selectField(label, name, options) {
  const nodes = options.map(([value, text]) => withAttributes(el("option", visible(text)), { value }));
  return el("label", label, withAttributes(el("select", ...nodes), { name }));
}

const noteField = () => inputField("Note for the next person (optional)", { name: "note", maxlength: 200 });

const durationField = () =>
  selectField("For", "for", [
    ["1h", "1 hour"],
    ["15m", "15 minutes"],
    ["6h", "6 hours"],
    ["1d", "1 day"],
    ["7d", "7 days"],
    ["", "Until it is lifted"],
  ]);

/** @param {Target} target */
const targetOf = ({ policy, values }) => ({ policy, values });

/**
 * @param {string} words
 * @param {{caller: Caller}} about
 */
const question = (words, { caller }) => [`${words} `, value(fullName(caller)), "?"];

/** @param {Standing} standing */
function grant(standing) {
  const amount = inputField("Extra units", { name: "amount", type: "number", min: 1, required: "" });
  const effect = `They are added to its limit under ${standing.policy} for this period.`;
  confirmChange(
    { title: question("Grant more to", standing), effect, fields: [amount, noteField()], verb: "Grant" },
    (fields) => ["grant", { ...targetOf(standing), ...fields, amount: Number(fields.amount) }],
  );
}

/** @param {Standing} standing */
function override(standing) {
  const limit = inputField("New limit", { name: "limit", placeholder: "200/min, unlimited or blocked", required: "" });
  const effect = `Its limit under ${standing.policy} is now ${standing.limit ?? "that of its plan"}. What it has spent is kept.`;
  const fields = [limit, durationField(), noteField()];
  confirmChange({ title: question("Override the limit of", standing), effect, fields, verb: "Override" }, (filled) => [
    "override",
    { ...targetOf(standing), ...filled },
  ]);
}

/** @param {Standing} standing */
function unblock(standing) {
  const effect = `This lifts a block from block_for under ${standing.policy}. What it has spent is kept. If that leaves no room, its next request starts a new block, so grant it more first.`;
  confirmChange({ title: question("Unblock", standing), effect, verb: "Unblock" }, () => [
    "unblock",
    targetOf(standing),
  ]);
}

/** @param {Standing} standing */
function resetSpending(standing) {
  const effect = `It gets its whole limit under ${standing.policy} again, and any block is lifted. This cannot be undone.`;
  confirmChange({ title: question("Reset", standing), effect, verb: "Reset", isRisky: true }, () => [
    "reset",
    targetOf(standing),
  ]);
}

/** @param {Standing} standing */
function ban(standing) {
  const range = rangeOf(standing.caller.ip ?? "");
  const parts = standing.values.filter((part) => !/^(route|method|manual)=/.test(part));
  const everywhere = [...parts, ...(range ? [`ip=${range}`] : [])].map((part) => [part, `Everywhere: ${part}`]);
  const where = selectField("Where", "value", [["", `Under ${standing.policy} only`], ...everywhere]);
  const fields = [where, durationField(), noteField()];
  confirmChange(
    {
      title: question("Ban", standing),
      effect: "Its requests will be refused with 403.",
      fields,
      verb: "Ban",
      isRisky: true,
    },
    (filled) => (filled.value ? ["ban-everywhere", filled] : ["ban", { ...targetOf(standing), ...filled }]),
  );
}

/** @param {string} who */
function banEverywhere(who) {
  const attributes = { name: "value", value: who, placeholder: "tenant=acme or ip=192.0.2.0/24", required: "" };
  const fields = [inputField("Identity, address or range", attributes), durationField(), noteField()];
  const effect =
    "Every request of theirs that is not exempt will be refused with 403. A range may have innocent callers in it too.";
  confirmChange({ title: ["Ban everywhere?"], effect, fields, verb: "Ban", isRisky: true }, (filled) => [
    "ban-everywhere",
    filled,
  ]);
}

/** @param {Policy} policy */
function switchMode({ name, mode, file_mode }) {
  const modes = [
    ["shadow", "Shadow: count, but refuse nobody"],
    ["enforce", "Enforce: refuse over the limit"],
    ["off", "Off: neither count nor refuse"],
  ];
  const fields = [
    selectField(
      "Mode",
      "mode",
      modes.filter(([each]) => each !== mode),
    ),
    durationField(),
    noteField(),
  ];
  const effect = `Its mode is now ${mode}, and the file says ${file_mode}. A switch does not affect bans, blocked plans or metering.`;
  confirmChange({ title: [`Switch ${name}?`], effect, fields, verb: "Switch", isRisky: true }, (filled) => [
    "mode",
    { policy: name, ...filled },
  ]);
}

/**
 * @param {Order} order
 * @param {string[]} values
 */
function lift(order, values) {
  const { kind, policy } = order;
  if (kind === "mode") {
    const effect = "It goes back to the mode in the policy file.";
    confirmChange({ title: [`Lift the switch on ${policy}?`], effect, verb: "Lift" }, () => ["lift-mode", { policy }]);
  } else if (policy === "*") {
    const dialog = {
      title: question("Lift the ban on", order),
      effect: "The policies will apply to it as usual.",
      verb: "Lift",
    };
    confirmChange(dialog, () => ["unban-everywhere", { value: values[0] }]);
  } else {
    const change = /** @type {const} */ ({ ban: "unban", grant: "revoke-grants", override: "lift-override" })[kind];
    const title = question(kind === "grant" ? "Lift all grants of" : `Lift the ${kind} on`, order);
    const effect = `Its other orders and its limit under ${policy} will apply as usual.`;
    confirmChange({ title, effect, verb: "Lift" }, () => [change, { policy, values }]);
  }
}

let toastTimer = 0;

async function sendChange() {
  if (!submitDialog) return;
  const confirm = byId("confirm", HTMLButtonElement);
  const entries = [...new FormData(byId("order", HTMLFormElement))].map(([name, text]) => [name, String(text)]);
  const toast = byId("toast", HTMLElement);
  const dialog = byId("dialog", HTMLDialogElement);
  confirm.disabled = true;
  try {
    const { message } = await api(...submitDialog(Object.fromEntries(entries.filter(([, text]) => text))));
    dialog.close();
    toast.textContent = visible(message);
  } catch (error) {
    const doubt = error instanceof NoAnswer ? " The change may have been made: check before you repeat it." : "";
    (dialog.open ? byId("dialog-error", HTMLElement) : toast).textContent = messageOf(error) + doubt;
  }
  confirm.disabled = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.replaceChildren(), 6_000);
  await refresh();
}

// Talking to the server

class NoAnswer extends Error {}

/**
 * @template {keyof Answers} Name
 * @param {Name} name
 * @param {object} [body] Makes the request a POST.
 * @returns {Promise<Answers[Name]>}
 */
async function api(name, body) {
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
async function refresh(withSlowReads = true) {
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

async function poll(number = 0) {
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
function savedToken(token) {
  try {
    if (token !== undefined) sessionStorage.setItem(TOKEN_KEY, token);
    return sessionStorage.getItem(TOKEN_KEY) ?? "";
  } catch {
    return token ?? "";
  }
}

/** @param {string} token */
function signIn(token) {
  if (/[^ -~]/.test(token)) signOut("That token was not accepted.");
  else Object.assign(state, { token: savedToken(token), signedOut: false });
}

/** @param {string} why */
function signOut(why) {
  Object.assign(state, { token: savedToken(""), signedOut: true, answers: {}, search: undefined });
  state.round += 1;
  state.failures.clear();
  document.title = "tower-quota";
  byId("dialog", HTMLDialogElement).close();
  byId("sign-in-error", HTMLElement).textContent = why;
  draw();
}

/** Takes the token out of the address, where it would be copied along with the link. */
function takeTokenFromLink() {
  const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  if (token === null) return;
  history.replaceState(null, "", location.pathname + location.search);
  signIn(token);
}

// Drawing and events

function draw() {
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
