// What holds for a sandbox beside its policy: grants, narrowings and the ceiling.

import { get, path } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { clock } from "../lib/format.js";
import { lacks } from "../lib/key.js";
import { poll } from "../lib/live.js";
import { deleteButton, listing, titled } from "../ui/listing.js";
import { card, code, errorSlot } from "../ui/widgets.js";
import { toYaml } from "./yaml.js";

/** @typedef {import("../lib/types.js").PolicyDocument} PolicyDocument */

const REFRESH_MS = 5000;

/** @param {string} id @param {AbortSignal} signal */
export function grantsCard(id, signal) {
  const unavailable = lacks("approve") && lacks("policy");
  const { element } = listing(signal, {
    label: "Grants",
    columns: [["Grant"], ["Ends"], ["Actions", "unseen snug"]],
    none: "It has none.",
    load: (loadSignal) => /** @type {Promise<import("../lib/types.js").Grant[]>} */ (get(path`sandboxes/${id}/grants`, loadSignal)),
    cells: (grant, refresh) => [
      titled(code(grant.entry), grant.once && "for one use", `by the key ${grant.key}`),
      grant.until ? clock(grant.until) : "With the sandbox",
      deleteButton({ verb: "Revoke", what: grant.entry, loss: "Its open connections are closed.", route: path`sandboxes/${id}/grants/${grant.id}`, unavailable }, refresh),
    ],
  });
  return card("Grants", h("span", { class: "muted" }, "On top of the policy"), element);
}

/** @param {string} id @param {AbortSignal} signal */
export function limitsCards(id, signal) {
  const [cards, errors] = [h("div", { class: "stack slot" }), errorSlot()];
  /** @param {string} title @param {PolicyDocument} policy */
  const limit = (title, policy) => card(title, h("span", { class: "muted" }, "Must also allow the traffic"), h("pre", { class: "padded document", tabindex: 0 }, toYaml(policy)));

  /** @param {AbortSignal} loadSignal */
  async function load(loadSignal) {
    /** @type {{narrowings: PolicyDocument[], inherited: number, ceiling: PolicyDocument | null}} */
    const { narrowings, inherited, ceiling } = await get(path`sandboxes/${id}/policy`, loadSignal);
    update(cards, [narrowings, inherited, ceiling], () => [
      ...narrowings.map((each, at) => limit(at < inherited ? "The policy of its source" : "A narrowing", each)),
      ceiling && limit("The gateway's ceiling", ceiling),
    ]);
  }

  poll(signal, REFRESH_MS, load, errors.show);
  return [errors.element, cards];
}
