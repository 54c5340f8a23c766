// A table that keeps itself current, and the question before one of its rows is deleted.

import { request } from "../lib/api.js";
import { assign, h, update } from "../lib/dom.js";
import { poll } from "../lib/live.js";
import { ask } from "./dialog.js";
import { toast } from "./toast.js";
import { button, errorSlot, loading, table } from "./widgets.js";

/** @typedef {import("../lib/dom.js").Child} Child */

const REFRESH_MS = 5000;
const MAX_ROWS = 200;
/** @type {Record<string, string>} */
const DONE = { Delete: "Deleted", Revoke: "Revoked", Stop: "Stopped" };

/**
 * @template Item
 * @param {AbortSignal} signal
 * @param {object} listing
 * @param {string} listing.label
 * @param {[heading: string, classes?: string][]} listing.columns
 * @param {(signal: AbortSignal) => Promise<Item[]>} listing.load
 * @param {(item: Item, refresh: () => void) => (Child | Child[])[]} listing.cells
 * @param {string} listing.none What it says without rows.
 */
export function listing(signal, { label, columns, load, cells, none }) {
  const body = h("div", {}, loading());
  const errors = errorSlot();
  /** @param {Item} item */
  const row = (item) => h("tr", {}, cells(item, refresh).map((content, at) => cell(content, ...columns[at])));

  /** @param {AbortSignal} loadSignal */
  async function draw(loadSignal) {
    const items = await load(loadSignal);
    update(body, items, () => {
      if (items.length === 0) return h("p", { class: "padded muted" }, none);
      const rest = items.length > MAX_ROWS && h("p", { class: "footnote" }, `The first ${MAX_ROWS} of ${items.length.toLocaleString()} are shown.`);
      return [assign(table(label, columns, h("tbody", {}, items.slice(0, MAX_ROWS).map(row))), { class: "folding listing" }), rest];
    });
  }

  const refresh = poll(signal, REFRESH_MS, draw, errors.show);
  return { element: h("div", {}, errors.element, body), refresh };
}

/** A folded row has no headings, so a `labelled` cell repeats its own. @param {Child | Child[]} content @param {string} heading */
function cell(content, heading, classes = "") {
  const label = classes.includes("labelled") && h("span", { class: "narrow muted" }, `${heading}: `);
  return h("td", { class: classes.includes("unseen") && "end" }, label, content);
}

/**
 * @param {{verb: string, what: string, loss: string, route: string, unavailable?: string | null}} deletion
 * @param {() => void} done
 */
export function deleteButton({ verb, what, loss, route, unavailable }, done) {
  const submit = async () => {
    await request("DELETE", route);
    toast(`${DONE[verb]} ${what}.`);
    done();
  };
  const open = () => void ask({ title: `${verb} ${what}?`, content: [h("p", {}, loss)], verb, dangerous: true, submit });
  return button(verb, open, { kind: "small quiet danger", label: `${verb} ${what}`, unavailable });
}

/** A row's first cell. @param {Child} name @param {...Child} details */
export function titled(name, ...details) {
  return [h("span", { class: "name" }, name), h("div", { class: "under" }, details.map((each) => each && h("span", {}, each)))];
}
