// API keys. The gateway keeps only their hashes.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { clock, counted, now } from "../lib/format.js";
import { deleteButton, listing, titled } from "../ui/listing.js";
import { badge, code, pageHead } from "../ui/widgets.js";

/** @typedef {import("../lib/key.js").Key & {id: string, createdAt: string | null, damaged?: boolean}} Listed */

const LOSS = "Its tokens, links, terminals and tunnels end with it. Its sandboxes run on.";

/** @param {AbortSignal} signal */
export function keysPage(signal) {
  const { element } = listing(signal, {
    label: "Keys",
    columns: [["Key"], ["May"], ["Expires", "labelled"], ["Actions", "unseen snug"]],
    none: "There is no key but the admin's.",
    load: (loadSignal) => /** @type {Promise<Listed[]>} */ (get("keys", loadSignal)),
    cells: ({ id, name, owner, scopes, sandboxes, policy, expiresAt, createdAt, damaged }, refresh) => [
      titled(name || code(id), name && code(id), `of ${owner}`),
      [
        damaged ? badge("damaged", "deny") : scopes.includes("admin") ? "admin" : scopes.join(", "),
        h("div", { class: "under" }, policy && `bound to ${policy}`, sandboxes && h("span", {}, `only ${counted(sandboxes.length, "sandbox", "sandboxes")}`)),
      ],
      expiresAt ? `${Date.parse(expiresAt) < now() ? "Expired " : ""}${clock(expiresAt)}` : "Never",
      (createdAt !== null || damaged) && deleteButton({ verb: "Revoke", what: `the key ${name || id}`, loss: LOSS, route: path`keys/${id}` }, refresh),
    ],
  });
  return h("div", { class: "stack" }, pageHead("Keys", [code("postern key create"), " makes one, and shows it only once."]), h("div", { class: "card" }, element));
}
