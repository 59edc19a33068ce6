// The headline and the alerts.

import { button, byId, el } from "./dom.js";
import { badge, callerLink, scopeTag } from "./parts.js";
import { signOut } from "./server.js";
import { canWrite, now, state } from "./state.js";
import { clock, exact, fullName, percent, sum, value } from "./words.js";

/** @import {Policies} from "./types.js" */

/** @param {string} policy */
export function lastMinute(policy) {
  const { traffic } = state.answers;
  const series = traffic?.policies.find((each) => each.policy === policy);
  /** @param {number[]} points */
  const total = (points = []) => sum(points.slice(-60 / (traffic?.step ?? 60)));
  const [admitted, refused] = [total(series?.admitted), total(series?.refused)];
  return { policy, admitted, refused, shadow: total(series?.shadow_refused), share: refused / (admitted + refused) };
}

/** @param {Policies} policies */
export function summary({ policies, store, instance, version }) {
  const minutes = policies.map(({ name }) => lastMinute(name));
  const [worst, ...others] = minutes.filter(({ refused }) => refused > 0).sort((a, b) => b.refused - a.refused);
  document.title = worst ? `${percent(worst.share)} refused by ${worst.policy} · tower-quota` : "tower-quota";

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

export function alerts() {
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
