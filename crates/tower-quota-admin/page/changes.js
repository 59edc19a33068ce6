// Changes, each behind a confirmation.

import { byId, el, present, withAttributes } from "./dom.js";
import { api, NoAnswer, refresh } from "./server.js";
import { state } from "./state.js";
import { fullName, messageOf, rangeOf, value, visible } from "./words.js";

/** @import {Child} from "./dom.js" */
/** @import {Caller, Change, Order, Policy, Standing, Target} from "./types.js" */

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

const noteField = () => inputField("Note for the next person (optional)", { name: "note", maxlength: 500 });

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
export const targetOf = ({ policy, values }) => ({ policy, values });

/**
 * @param {string} words
 * @param {{caller: Caller}} about
 */
const question = (words, { caller }) => [`${words} `, value(fullName(caller)), "?"];

/** @param {Standing} standing */
export function grant(standing) {
  const amount = inputField("Extra units", { name: "amount", type: "number", min: 1, required: "" });
  const span = standing.limit?.endsWith("/lifetime") ? "until they are lifted" : "for this period";
  const effect = `They are added to its limit under ${standing.policy} ${span}.`;
  confirmChange(
    { title: question("Grant more to", standing), effect, fields: [amount, noteField()], verb: "Grant" },
    (fields) => ["grant", { ...targetOf(standing), ...fields, amount: Number(fields.amount) }],
  );
}

/** @param {Standing} standing */
export function override(standing) {
  const limit = inputField("New limit", { name: "limit", placeholder: "200/min, unlimited or blocked", required: "" });
  const effect = `Its limit under ${standing.policy} is now ${standing.limit ?? "that of its plan"}. What it has spent is kept.`;
  const fields = [limit, durationField(), noteField()];
  confirmChange({ title: question("Override the limit of", standing), effect, fields, verb: "Override" }, (filled) => [
    "override",
    { ...targetOf(standing), ...filled },
  ]);
}

/** @param {Standing} standing */
export function unblock(standing) {
  const effect = `This lifts a block from block_for under ${standing.policy}, and forgets earlier ones. What it has spent is kept. If that leaves no room, its next request starts a new block, so grant it more first.`;
  confirmChange({ title: question("Unblock", standing), effect, verb: "Unblock" }, () => [
    "unblock",
    targetOf(standing),
  ]);
}

/** @param {Standing} standing */
export function resetSpending(standing) {
  const effect = `It gets its whole limit under ${standing.policy} again, and any block is lifted. This cannot be undone.`;
  confirmChange({ title: question("Reset", standing), effect, verb: "Reset", isRisky: true }, () => [
    "reset",
    targetOf(standing),
  ]);
}

/** @param {Standing} standing */
export function ban(standing) {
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
export function banEverywhere(who) {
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
export function switchMode({ name, mode, file_mode }) {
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
export function lift(order, values) {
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

export async function sendChange() {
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
