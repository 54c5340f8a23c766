// Private networks, and their members.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { listing } from "../ui/listing.js";
import { badge, code, pageHead } from "../ui/widgets.js";

/** @typedef {{sandboxID: string, name: string | null, host: string | null, phase: string}} Member */

/** @param {AbortSignal} signal */
async function loadMembers(signal) {
  /** @type {{name: string, members: Member[]}[]} */
  const networks = await get("networks", signal);
  return networks.flatMap(({ name, members }) => members.map((member) => ({ ...member, network: name })));
}

/** @param {AbortSignal} signal */
export function peersPage(signal) {
  const { element } = listing(signal, {
    label: "Members",
    columns: [["Sandbox"], ["Network", "labelled"], ["Reached as"], ["State", "snug"]],
    none: "No sandbox is on a private network.",
    load: loadMembers,
    cells: ({ network, sandboxID, name, host, phase }) => [
      h("a", { class: "name", href: path`#/sandboxes/${sandboxID}` }, name ?? sandboxID),
      network,
      h("code", { class: "target" }, host),
      badge(phase),
    ],
  });
  const head = pageHead("Private networks", ["Members reach each other by name, as far as their policies allow. ", code("postern create --network"), " joins one."]);
  return h("div", { class: "stack" }, head, h("div", { class: "card" }, element));
}
