// The list of sandboxes.

import { listSandboxes, path } from "../lib/api.js";
import { assign, fill, h, reconcile, update } from "../lib/dom.js";
import { counted, relative } from "../lib/format.js";
import { cannotCreate, key } from "../lib/key.js";
import { poll } from "../lib/live.js";
import { isGuard, nameOf } from "../lib/types.js";
import { createSandbox, freezeOrWake } from "../sandbox/actions.js";
import { labels, machineOf, policyLink } from "../sandbox/details.js";
import { badge, button, code, empty, errorSlot, loading, pageHead, searchBox, select, table } from "../ui/widgets.js";

/** @typedef {import("../lib/types.js").Sandbox} Sandbox */

const REFRESH_MS = 2000;
const MAX_ROWS = 200;
const MAX_LABELS = 3;

/** @param {AbortSignal} signal */
export function sandboxesPage(signal) {
  /** @type {Sandbox[]} */
  let sandboxes = [];
  let complete = true;
  const search = searchBox("Filter by name, id or label", draw);
  const states = ["running", "frozen", "stopped"];
  const state = select([["", "Any state"], ...states.map(option)], { "aria-label": "State", onchange: draw });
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

  function draw() {
    const words = search.value.toLowerCase().split(/\s+/);
    const matching = sandboxes.filter((sandbox) => {
      const text = searchable(sandbox);
      return (!state.value || sandbox.phase === state.value) && words.every((word) => text.includes(word));
    });
    reconcile(rows, "tr", matching.slice(0, MAX_ROWS), (sandbox) => sandbox.sandboxID, drawRow);
    listing.hidden = matching.length === 0;
    const running = sandboxes.filter((sandbox) => sandbox.phase === "running").length;
    fill(summary, `${counted(sandboxes.length, "sandbox", "sandboxes")}, ${running} running`);
    update(after, [sandboxes.length, matching.length, complete], () => {
      if (sandboxes.length === 0) {
        const how = h("p", {}, "Make one here, with ", code("postern create"), " or with an E2B SDK. It shows up at once.");
        return empty("box", "No sandboxes yet", how);
      }
      if (matching.length === 0) return empty("box", "No sandbox matches", h("p", {}, "Try a shorter filter, or another state."));
      if (!complete) return h("p", { class: "footnote" }, `Only the newest ${sandboxes.length} are searched. `, code("postern ls"), " lists all.");
      return matching.length > MAX_ROWS && h("p", { class: "footnote" }, `The newest ${MAX_ROWS} of ${matching.length}. Filter to find the rest.`);
    });
  }

  /** @param {HTMLElement} row @param {Sandbox} sandbox */
  function drawRow(row, sandbox) {
    const created = relative(sandbox.startedAt);
    update(row, [sandbox.phase, sandbox.policy, sandbox.metadata, sandbox.cluster?.node, created], () => [
      h(
        "td",
        {},
        h("a", { class: "name", href: path`#/sandboxes/${sandbox.sandboxID}` }, nameOf(sandbox)),
        h("div", { class: "under" }, sandbox.name !== null && code(sandbox.sandboxID), ownerOf(sandbox), nodeOf(sandbox), labels(sandbox, MAX_LABELS)),
      ),
      h("td", {}, badge(sandbox.phase)),
      h("td", { class: "optional" }, machineOf(sandbox), h("div", { class: "under" }, !isGuard(sandbox) && sandbox.templateID)),
      h("td", { class: "optional" }, policyLink(sandbox)),
      h("td", { class: "optional muted nowrap" }, created),
      h("td", { class: "end" }, freezeOrWake(sandbox, () => refresh(), "small")),
    ]);
  }

  /** @param {AbortSignal} loadSignal */
  async function load(loadSignal) {
    ({ sandboxes, complete } = await listSandboxes(loadSignal));
    draw();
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

/** @param {Sandbox} sandbox */
function searchable({ name, sandboxID, owner, templateID, policy, cluster, metadata = {} }) {
  const pairs = Object.entries(metadata).map((pair) => pair.join("="));
  return [name, sandboxID, owner, templateID, policy, cluster?.node, ...pairs].join(" ").toLowerCase();
}
