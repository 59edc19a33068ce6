// One caller's standings.

import { ban, banEverywhere, grant, override, resetSpending, targetOf, unblock } from "./changes.js";
import { button, byId, el, present, withAttributes } from "./dom.js";
import { orderRow } from "./lists.js";
import { draw } from "./page.js";
import { badge, bar, figure, path, plot, scopeTag, yOf } from "./parts.js";
import { api } from "./server.js";
import { canWrite, now, state } from "./state.js";
import { count, duration, exact, fullName, isRange, messageOf, sum, value, visible } from "./words.js";

/** @import {Search, Standing, Target, Usage} from "./types.js" */

const DAY_MS = 86_400_000;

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
function verdict({ banned, limit, remaining, retry_after, mode, seen, refused }) {
  const isSpent = retry_after !== null || (remaining === 0 && limit?.endsWith("/lifetime"));
  if (refused && banned) return ["Banned", "bad"];
  if (refused && limit === "blocked") return ["Blocked", "bad"];
  if (mode === "off") return ["Policy is off", "warn"];
  if (mode === "shadow" && (isSpent || banned || limit === "blocked")) return ["Would be refused", "warn"];
  if (limit === "blocked") return ["Blocks some requests", ""];
  if (retry_after !== null) return [`Refused for ${duration(retry_after)}`, "bad"];
  if (refused) return ["Spent, and does not renew", "bad"];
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
  const { policy, used, remaining, reset, limit, limit_from, granted, offences } = standing;
  const [text, tone] = verdict(standing);
  const facts = [
    limit && `Limit ${limit}${limit_from ? `, from ${LIMIT_SOURCES[limit_from] ?? limit_from}` : ""}`,
    granted > 0 && `${exact(granted)} granted`,
    offences !== null && offences > 0 && `${exact(offences)} recent ${offences === 1 ? "block" : "blocks"}`,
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
        (standing.has_block !== false || Boolean(offences)) && button("Unblock", () => unblock(standing)),
      ),
  );
  return withAttributes(card, { "aria-label": policy });
}

/** @param {Search} search */
export function callerSection({ values, standings, error, usage }) {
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
export async function find(values, policy) {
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
export async function readCaller(search, withUsage) {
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
