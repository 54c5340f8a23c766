// Secrets, and where each was last used. No route returns a value.

import { getAll, path, request, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { clock } from "../lib/format.js";
import { key, lacks } from "../lib/key.js";
import { deleteButton, listing, titled } from "../ui/listing.js";
import { code, pageHead } from "../ui/widgets.js";

/** @typedef {{name: string, hosts: string[], updatedAt: string}} Secret */

const LOSS = "Requests that need it are refused from then on. Its value cannot be brought back.";
/** Each takes a search of the log. */
const MAX_LOOKED_UP = 50;

/** @param {AbortSignal} signal */
export function secretsPage(signal) {
  /** Looked up once, and one at a time. @type {Map<string, HTMLElement>} */
  const uses = new Map();
  let lookingUp = Promise.resolve();

  /** @param {string} name */
  function lastUse(name) {
    if (!uses.has(name) && uses.size < MAX_LOOKED_UP && !lacks("read")) {
      const cell = h("div", { class: "muted" }, "Looking…");
      uses.set(name, cell);
      lookingUp = lookingUp.then(() => findUse(name, signal)).then((found) => cell.replaceWith(uses.set(name, found).get(name) ?? ""));
    }
    return uses.get(name) ?? code(`postern log --secret ${name}`);
  }

  const { element } = listing(signal, {
    label: "Secrets",
    columns: [["Secret"], ["Last used", "labelled"], ["Changed", "snug labelled"], ["Actions", "unseen snug"]],
    none: "There are no secrets yet.",
    load: (loadSignal) => /** @type {Promise<Secret[]>} */ (getAll("secrets", loadSignal)),
    cells: ({ name, hosts, updatedAt }, refresh) => [
      titled(name, hosts.length > 0 ? `for ${hosts.join(", ")}` : "for header rules only"),
      lastUse(name),
      h("span", { class: "muted nowrap" }, clock(updatedAt)),
      deleteButton({ verb: "Delete", what: `the secret ${name}`, loss: LOSS, route: path`secrets/${name}` }, refresh),
    ],
  });
  const head = pageHead("Secrets", [code("postern secret set"), " stores one. Its value is never shown, here or in a sandbox."]);
  return h("div", { class: "stack" }, head, h("div", { class: "card" }, element));
}

/** @param {string} name @param {AbortSignal} signal */
async function findUse(name, signal) {
  const secret = name.includes("/") ? name : `${key.owner}/${name}`;
  const reading = request("GET", withQuery("log", { secret, limit: 1 }), { signal });
  const line = await reading.then((response) => response.text()).catch(() => null);
  if (!line) return h("div", { class: "muted" }, line === null ? "The log cannot be read" : "Not in the log");
  /** @type {import("../lib/types.js").Decision} */
  const { target, time, sandbox, name: by } = JSON.parse(line);
  return h("div", {}, h("code", { class: "target" }, target), h("div", { class: "under" }, `${clock(time)}, by ${by ?? sandbox}`));
}
