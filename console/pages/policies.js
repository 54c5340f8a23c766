// Stored policies and presets.

import { findSandboxes, getAll, path } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { counted, relative } from "../lib/format.js";
import { cannotStore } from "../lib/key.js";
import { poll } from "../lib/live.js";
import { policyEditor } from "../policy/editor.js";
import { revisionsCard } from "../policy/revisions.js";
import { ask } from "../ui/dialog.js";
import { deleteButton } from "../ui/listing.js";
import { badge, button, errorSlot, field, loading, pageHead, table } from "../ui/widgets.js";

/** @typedef {import("../lib/types.js").PolicyListing} PolicyListing */

const REFRESH_MS = 5000;

/** @param {AbortSignal} signal */
export function policiesPage(signal) {
  const body = h("div", { class: "card" }, loading());
  const errors = errorSlot();
  /** @type {PolicyListing[]} */
  let policies = [];

  /** @param {AbortSignal} loadSignal */
  async function load(loadSignal) {
    const [listed, { followers }] = await Promise.all([getAll("policies", loadSignal), findSandboxes({ limit: 0 }, loadSignal)]);
    policies = listed;
    const rows = policies.map(({ name, preset, updatedAt }) => ({
      name,
      preset,
      updated: updatedAt ? relative(updatedAt) : "–",
      followers: Object.hasOwn(followers, name) ? followers[name] : 0,
    }));
    update(body, rows, () =>
      table(
        "Policies",
        [["Name"], ["Kind", "optional"], ["Followed by"], ["Changed", "optional"], ["Actions", "unseen snug"]],
        h("tbody", {}, rows.map(row)),
      ),
    );
  }

  /** @param {{name: string, preset: boolean, updated: string, followers: number}} policy */
  function row({ name, preset, updated, followers }) {
    const unavailable = cannotStore() ?? (followers > 0 ? "Sandboxes still follow it." : null);
    const deletion = { verb: "Delete", what: name, loss: "Its revisions are kept, so it can be brought back.", route: path`policies/${name}`, unavailable };
    return h(
      "tr",
      {},
      h("td", {}, h("a", { class: "name", href: path`#/policies/${name}` }, name)),
      h("td", { class: "optional" }, preset ? badge("preset", "plain") : badge("stored", "accent")),
      h("td", { class: followers > 0 ? "nowrap" : "muted" }, followers > 0 ? counted(followers, "sandbox", "sandboxes") : "–"),
      h("td", { class: "optional muted" }, updated),
      h("td", { class: "end" }, !preset && deleteButton(deletion, refresh)),
    );
  }

  const refresh = poll(signal, REFRESH_MS, load, errors.show);
  const add = button("New policy", () => askName(policies), { icon: "plus", kind: "primary", unavailable: cannotStore() });
  const head = pageHead("Policies", "A change to a stored policy reaches every sandbox that follows it.", add);
  return h("div", { class: "stack" }, head, errors.element, body);
}

/** @param {string} name @param {AbortSignal} signal */
export function policyPage(name, signal) {
  const head = h("div", {}, h("a", { href: "#/policies", class: "crumb" }, "Policies"), h("h1", {}, name));
  return h("div", { class: "stack" }, head, policyEditor({ name }, signal), revisionsCard(name, signal));
}

/** @param {PolicyListing[]} policies */
function askName(policies) {
  const name = h("input", { required: true, maxlength: 63, pattern: "[A-Za-z0-9][A-Za-z0-9._\\-]*", spellcheck: "false" });
  ask({
    title: "New policy",
    content: [field("Name", name, "Letters, digits, dots, dashes and underscores.")],
    verb: "Write it",
    submit(goTo) {
      if (policies.some((policy) => policy.name === name.value)) throw new Error(`There already is a policy ${name.value}.`);
      goTo(path`#/policies/${name.value}`);
    },
  });
}
