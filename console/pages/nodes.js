// The nodes of a cluster.

import { get, path, request } from "../lib/api.js";
import { assign, h, reconcile, update } from "../lib/dom.js";
import { bytes, counted } from "../lib/format.js";
import { poll } from "../lib/live.js";
import { ask } from "../ui/dialog.js";
import { badge, button, code, empty, errorSlot, loading, pageHead, table } from "../ui/widgets.js";

/**
 * @typedef {object} Member
 * @property {string} id
 * @property {string} name
 * @property {string} address
 * @property {string} state
 * @property {boolean} draining
 * @property {number} freeBytes
 * @property {number} sandboxes
 * @property {number} running
 * @property {number | null} unsent
 * @property {string | null} obstacle
 */

const REFRESH_MS = 2000;
/** @type {Record<string, string>} */
const TONES = { up: "running", stopped: "stopped" };

/** @param {AbortSignal} signal */
export function nodesPage(signal) {
  const rows = h("tbody");
  const listing = table("Nodes", [["Name"], ["State", "snug"], ["Sandboxes", "optional"], ["Free memory", "optional"], ["Actions", "unseen snug"]], rows);
  assign(listing, { hidden: true });
  const after = h("div", {}, loading());
  const errors = errorSlot();

  /** @param {AbortSignal} loadSignal */
  async function load(loadSignal) {
    /** @type {Member[]} */
    const nodes = await get("nodes", loadSignal);
    reconcile(rows, "tr", nodes, (node) => node.id, drawRow);
    listing.hidden = nodes.length === 0;
    const how = () => h("p", {}, "A cluster needs PostgreSQL as its ", code("--database"), ", and a ", code("--backup-store"), ".");
    update(after, nodes.length, () => nodes.length === 0 && empty("servers", "This gateway is on its own", how()));
  }

  /** @param {HTMLElement} row @param {Member} node */
  function drawRow(row, node) {
    if (row.children.length === 0) row.append(h("td"), h("td"), h("td", { class: "optional" }), h("td", { class: "optional" }), h("td", { class: "end" }));
    const [name, state, load, free, action] = /** @type {HTMLElement[]} */ ([...row.children]);
    const unsent = node.unsent ? `${counted(node.unsent, "layer")} not uploaded` : null;
    update(name, [node.address, node.obstacle], () => [h("strong", {}, node.name), h("div", { class: "under" }, code(node.address), node.obstacle)]);
    update(state, [node.state, node.draining], () => [badge(node.state, TONES[node.state] ?? "bad"), node.draining && h("div", { class: "under" }, "draining")]);
    update(load, [node.sandboxes, node.running, unsent], () => [`${node.sandboxes}, ${node.running} running`, h("div", { class: "under" }, unsent)]);
    update(free, node.freeBytes, () => (node.freeBytes > 0 ? bytes(node.freeBytes) : "None"));
    update(action, node.draining, () => button(node.draining ? "Undrain" : "Drain", () => toggle(node), { kind: "small" }));
  }

  /** @param {Member} node */
  async function toggle({ id, name, draining }) {
    const submit = async () => {
      await request(draining ? "DELETE" : "POST", path`nodes/${id}/drain`);
      refresh();
    };
    if (draining) return submit();
    const content = [h("p", {}, "Its sandboxes move to the other nodes, and it gets no new ones. Their open streams end.")];
    ask({ title: `Drain ${name}?`, content, verb: "Drain", submit });
  }

  const refresh = poll(signal, REFRESH_MS, load, errors.show);
  return h("div", { class: "stack" }, pageHead("Nodes", "The gateways that share this database."), errors.element, h("div", { class: "card" }, listing, after));
}
