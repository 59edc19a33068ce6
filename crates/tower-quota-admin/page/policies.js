// A card for each policy.

import { banEverywhere, switchMode } from "./changes.js";
import { button, el, withAttributes } from "./dom.js";
import { badge, bar, callerLink, expander, figure, heading, path, plot, yOf } from "./parts.js";
import { canWrite, state } from "./state.js";
import { lastMinute } from "./summary.js";
import { clock, compact, count, duration, exact, rangeOf, shortName, sum, value } from "./words.js";

/** @import {Policies, Policy, Ranked, Series, Traffic} from "./types.js" */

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

/** Bans everywhere belong to no policy, so they have a card of their own while they refuse anything. */
function bansCard() {
  const { traffic, callers } = state.answers;
  const series = traffic?.policies.find((each) => each.policy === "*");
  if (!traffic || !series?.refused.some(Boolean)) return undefined;
  const refused = callers?.policies.find((each) => each.policy === "*")?.refused ?? [];
  return el(
    "article.card",
    el("h3", "Bans everywhere"),
    el("dl.figures", figure("Refused / min", count(lastMinute("*").refused), "refused")),
    trafficChart(traffic, series),
    el("div.ranks", ranking(`Refused most, ${duration(callers?.seconds ?? 0)}`, "*", refused, "refused")),
  );
}

/** @param {Policies} policies */
export const policySection = ({ policies }) => [
  heading("Traffic by policy", state.answers.traffic?.scope),
  policies.length > 0
    ? el("div.grid", ...policies.map(policyCard), bansCard())
    : el("p.card.muted", "There are no policies."),
];
