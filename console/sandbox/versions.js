// The tree of a sandbox's versions, with fork and rollback.

import { get, path, post } from "../lib/api.js";
import { h, svg, update } from "../lib/dom.js";
import { bytes, clock } from "../lib/format.js";
import { poll } from "../lib/live.js";
import { isGuard, nameOf } from "../lib/types.js";
import { ask } from "../ui/dialog.js";
import { toast } from "../ui/toast.js";
import { badge, button, card, code, empty, errorSlot, loading } from "../ui/widgets.js";
import { cannotSave, forkButton } from "./actions.js";
import { layOut } from "./lanes.js";

/** @typedef {import("../lib/types.js").Sandbox} Sandbox */
/** @typedef {import("../lib/types.js").Version} Version */

const REFRESH_MS = 3000;
const LANE_WIDTH = 18;
/** @type {Record<string, string>} */
const KINDS = {
  template: "Template",
  freeze: "Frozen",
  snapshot: "Snapshot",
  periodic: "Periodic snapshot",
  fork: "Saved for a fork",
  backup: "Saved for a backup",
  reset: "Saved at a reset",
  stop: "Powered off",
  expiry: "Memory expired",
  stranded: "Kept by a node that came back",
};

/** @param {import("../pages/sandbox.js").Watched} watched @param {AbortSignal} signal */
export function versionsCard(watched, signal) {
  if (isGuard(watched.current)) {
    return h("div", { class: "card" }, empty("fork", "No versions", h("p", {}, "A guarded command has no VM to save.")));
  }
  const body = h("div", {}, loading());
  const errors = errorSlot();
  const done = () => {
    watched.refresh();
    refresh();
  };

  /** @param {AbortSignal} loadSignal */
  async function load(loadSignal) {
    /** @type {Version[]} */
    const versions = await get(path`sandboxes/${watched.current.sandboxID}/versions`, loadSignal);
    update(body, [versions, watched.current.phase], () => {
      if (versions.length > 0) return tree(watched.current, versions, done);
      return empty("camera", "No versions yet", h("p", {}, "Each snapshot and each freeze saves one, to fork or to roll back to."));
    });
  }

  const refresh = poll(signal, REFRESH_MS, load, errors.show);
  watched.onChange(signal, refresh);
  return card("Versions", h("span", { class: "muted" }, "Newest first"), errors.element, body);
}

/** @param {Sandbox} sandbox @param {Version[]} versions @param {() => void} done */
function tree(sandbox, versions, done) {
  const isRunning = sandbox.phase === "running";
  const present = { id: "", previous: versions.find((version) => version.current)?.id ?? null };
  const rows = layOut(isRunning ? [present, ...versions] : versions);
  const width = LANE_WIDTH * (1 + Math.max(...rows.map((row) => row.lane)));
  const items = rows.map((row, index) => {
    const version = versions[isRunning ? index - 1 : index];
    if (!version) {
      const origin = present.previous ? ["Has run on from ", code(present.previous)] : "Not saved yet";
      const text = h("div", { class: "grow" }, h("strong", {}, "Now"), " ", badge("running"), h("div", { class: "under" }, h("span", {}, origin)));
      return h("li", {}, graph(row, width, "live"), text);
    }
    const actions = h("div", { class: "tools" }, forkButton(sandbox, version.id), rollBackButton(sandbox, version, done));
    return h("li", { "data-version": version.id }, graph(row, width, version.current ? "current" : ""), describe(version, row), actions);
  });
  return h("ol", { class: "rows tree", "aria-label": "Version tree" }, items);
}

/** @param {Version} version @param {import("./lanes.js").Row} row */
function describe({ id, kind, names, current, createdAt, memory, changedBytes, previous, uploaded }, { hasParent }) {
  const contents = `${clock(createdAt)} · ${memory ? "memory and disk" : "disk only"} · ${bytes(changedBytes)} changed${uploaded === false ? " · not uploaded yet" : ""}`;
  return h(
    "div",
    { class: "grow" },
    h("strong", {}, KINDS[kind] ?? kind, names.length > 0 && `: ${names.join(", ")}`),
    " ",
    current && badge("current", "accent"),
    h("div", { class: "under" }, code(id), h("span", {}, contents), hasParent && h("span", { class: "unseen" }, `follows ${previous}`)),
  );
}

/** @param {import("./lanes.js").Row} row @param {number} width @param {string} kind */
function graph({ lane, children, passing, hasParent }, width, kind) {
  /** @param {number} at */
  const x = (at) => LANE_WIDTH * (at + 0.5);
  const lines = [
    ...passing.map((other) => `M${x(other)} 0V100`),
    ...children.map((child) => `M${x(child)} 0Q${x(child)} 50 ${x(lane)} 50`),
    hasParent ? `M${x(lane)} 50V100` : "",
  ];
  const dot = h("span", { class: `dot ${kind}` });
  const drawing = svg("svg", { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none" }, svg("path", { d: lines.join("") }));
  const element = h("div", { class: "graph", "aria-hidden": "true" }, drawing, dot);
  dot.style.left = `${x(lane)}px`;
  element.style.width = `${width}px`;
  return element;
}

/** @param {Sandbox} sandbox @param {Version} version @param {() => void} done */
function rollBackButton(sandbox, { id, createdAt, memory }, done) {
  const open = () => {
    const restored = memory ? "Its memory and disk go" : "It boots afresh, and its disk goes";
    ask({
      title: `Roll ${nameOf(sandbox)} back?`,
      content: [
        h("p", {}, `${restored} back to ${clock(createdAt)}, and its open connections and terminals close. Its policy and tokens stay.`),
        h("p", {}, "The present state is saved first, so this can be undone."),
      ],
      verb: "Roll back",
      async submit() {
        await post(path`sandboxes/${sandbox.sandboxID}/versions/${id}/rollback`);
        toast(`Rolled ${nameOf(sandbox)} back.`);
        done();
      },
    });
  };
  return button("Roll back", open, { icon: "undo", kind: "small", label: `Roll back to ${id}`, unavailable: cannotSave(sandbox) });
}
