// Volumes, and the sandboxes that mount them.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { bytes, clock } from "../lib/format.js";
import { lacks } from "../lib/key.js";
import { deleteButton, listing, titled } from "../ui/listing.js";
import { code, pageHead } from "../ui/widgets.js";

/** @typedef {{sandboxID: string, name: string | null, path: string, readOnly: boolean}} Mount */
/** @typedef {{volumeID: string, name: string, sizeBytes: number, usedBytes: number, createdAt: string, mounts: Mount[]}} Volume */

const LOSS = "Its files are deleted with it. Its backups stay.";
const MAX_MOUNTS = 5;

/** @param {Mount[]} mounts */
function mountedBy(mounts) {
  if (mounts.length === 0) return h("span", { class: "muted" }, "No sandbox");
  const line = (/** @type {Mount} */ { sandboxID, name, path: place, readOnly }) =>
    h("div", {}, h("a", { href: path`#/sandboxes/${sandboxID}` }, name ?? sandboxID), " at ", h("code", { class: "target" }, place), readOnly && ", read-only");
  return [...mounts.slice(0, MAX_MOUNTS).map(line), mounts.length > MAX_MOUNTS && h("div", { class: "muted" }, `and ${mounts.length - MAX_MOUNTS} more`)];
}

/** @param {AbortSignal} signal */
export function volumesPage(signal) {
  const { element } = listing(signal, {
    label: "Volumes",
    columns: [["Volume"], ["Used", "labelled"], ["Mounted by"], ["Actions", "unseen snug"]],
    none: "There are no volumes yet.",
    load: (loadSignal) => /** @type {Promise<Volume[]>} */ (get("volumes", loadSignal)),
    cells: ({ volumeID, name, sizeBytes, usedBytes, createdAt, mounts }, refresh) => {
      const unavailable = lacks("create") ?? (mounts.length > 0 ? "Kill the sandboxes that mount it first" : null);
      return [
        titled(name, `made ${clock(createdAt)}`),
        h("span", { class: "nowrap" }, `${bytes(usedBytes)} of ${bytes(sizeBytes)}`),
        mountedBy(mounts),
        deleteButton({ verb: "Delete", what: `the volume ${name}`, loss: LOSS, route: path`volumes/${volumeID}`, unavailable }, refresh),
      ];
    },
  });
  const head = pageHead("Volumes", ["Files that sandboxes share, and that outlive them. ", code("postern volume create"), " makes one."]);
  return h("div", { class: "stack" }, head, h("div", { class: "card" }, element));
}
