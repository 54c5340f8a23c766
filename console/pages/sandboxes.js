// The list of sandboxes.

import { findSandboxes, path } from "../lib/api.js";
import { assign, fill, h, reconcile, update } from "../lib/dom.js";
import { counted, relative } from "../lib/format.js";
import { cannotCreate, key } from "../lib/key.js";
import { poll } from "../lib/live.js";
import { isGuard, nameOf } from "../lib/types.js";
import { createSandbox, freezeOrWake } from "../sandbox/actions.js";
import { deletionOf, stateBadge } from "../sandbox/deadlines.js";
import { labels, machineOf, policyLink } from "../sandbox/details.js";
import { button, code, empty, errorSlot, loading, pageHead, searchBox, select, table } from "../ui/widgets.js";

/** @typedef {import("../lib/types.js").Sandbox} Sandbox */

const REFRESH_MS = 2000;
const MAX_LABELS = 3;

/** It outlasts a visit to a sandbox. */
const filter = { search: "", phase: "" };

/** @param {AbortSignal} signal */
export function sandboxesPage(signal) {
  const filtered = () => {
    Object.assign(filter, { search: search.value, phase: state.value });
    refresh();
  };
  const search = Object.assign(searchBox("Filter by name, id or label", filtered), { value: filter.search });
  const states = ["running", "frozen", "stopped"];
  const state = Object.assign(select([["", "Any state"], ...states.map(option)], { "aria-label": "State", onchange: filtered }), { value: filter.phase });
  const summary = h("span", { class: "muted" });
  const rows = h("tbody");
  const listing = table(
    "Sandboxes",
    [["Name"], ["State", "snug"], ["Machine", "optional"], ["Policy", "optional"], ["Created", "optional"], ["Actions", "unseen snug"]],
    rows,
  );
  assign(listing, { class: "folding sandboxes", hidden: true });
  const after = h("div", {}, loading());
  const errors = errorSlot();
  const newButton = () => button("New sandbox", createSandbox, { icon: "plus", kind: "primary", unavailable: cannotCreate() });

  /** @param {AbortSignal} loadSignal */
  async function load(loadSignal) {
    const { sandboxes, total, running, matching } = await findSandboxes(filter, loadSignal);
    reconcile(rows, "tr", sandboxes, (sandbox) => sandbox.sandboxID, drawRow);
    listing.hidden = matching === 0;
    fill(summary, `${counted(total, "sandbox", "sandboxes")}, ${running.toLocaleString()} running`);
    update(after, [total, matching], () => {
      if (total === 0) {
        const how = h("p", {}, "Make one here, with ", code("postern create"), " or with an E2B SDK. It shows up at once.");
        return empty("box", "No sandboxes yet", how);
      }
      if (matching === 0) return empty("box", "No sandbox matches", h("p", {}, "Try a shorter filter, or another state."));
      return matching > sandboxes.length && h("p", { class: "footnote" }, `The newest ${sandboxes.length} of ${matching.toLocaleString()}. Filter to find the rest.`);
    });
  }

  /** @param {HTMLElement} row @param {Sandbox} sandbox */
  function drawRow(row, sandbox) {
    const created = relative(sandbox.startedAt);
    const deletion = deletionOf(sandbox);
    const warning = deletion && `deleted ${relative(deletion)}`;
    update(row, [sandbox.phase, sandbox.pausedAt, sandbox.onTimeout, warning, sandbox.policy, sandbox.metadata, sandbox.cluster?.node, created], () => [
      h(
        "td",
        {},
        h("a", { class: "name", href: path`#/sandboxes/${sandbox.sandboxID}` }, nameOf(sandbox)),
        h("div", { class: "under" }, sandbox.name !== null && code(sandbox.sandboxID), ownerOf(sandbox), nodeOf(sandbox), labels(sandbox, MAX_LABELS)),
      ),
      h("td", {}, stateBadge(sandbox), warning && h("div", { class: "under nowrap doomed" }, warning)),
      h("td", { class: "optional" }, machineOf(sandbox), h("div", { class: "under" }, !isGuard(sandbox) && sandbox.templateID)),
      h("td", { class: "optional" }, policyLink(sandbox)),
      h("td", { class: "optional muted nowrap" }, created),
      h("td", { class: "end" }, freezeOrWake(sandbox, () => refresh(), "small")),
    ]);
  }

  const refresh = poll(signal, REFRESH_MS, load, errors.show);

  return h(
    "div",
    { class: "stack" },
    pageHead("Sandboxes", "Looking at a sandbox neither wakes it nor keeps it awake.", newButton()),
    errors.element,
    h("div", { class: "card" }, h("div", { class: "toolbar" }, search, state, summary), listing, after),
  );
}

/** @param {Sandbox} sandbox */
function ownerOf({ owner }) {
  return owner !== key.owner && h("span", {}, `owned by ${owner}`);
}

/** @param {Sandbox} sandbox */
function nodeOf({ cluster }) {
  return Boolean(cluster?.node) && h("span", {}, `on ${cluster?.node}`);
}

/** @param {string} state @returns {[string, string]} */
function option(state) {
  return [state, state[0].toUpperCase() + state.slice(1)];
}
