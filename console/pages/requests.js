// What waits for a person. Targets, reasons and bodies are the guests' text.

import { get, path, request } from "../lib/api.js";
import { h, reconcile, update } from "../lib/dom.js";
import { key, lacks } from "../lib/key.js";
import { poll } from "../lib/live.js";
import { ask } from "../ui/dialog.js";
import { toast } from "../ui/toast.js";
import { button, code, empty, errorSlot, facts, field, loading, notice, pageHead, select, TERMS } from "../ui/widgets.js";

/**
 * @typedef {object} Waiting
 * @property {string} id
 * @property {string} askedAt
 * @property {string} sandbox
 * @property {string | null} name
 * @property {string} owner
 * @property {string} target
 * @property {string | null} credential
 * @property {string | null} grant
 * @property {string | null} reason
 * @property {string | null} query
 * @property {string | null} headers
 * @property {string | null} body
 * @property {boolean} truncated
 */

const REFRESH_MS = 1000;

/** @param {AbortSignal} signal */
export function requestsPage(signal) {
  const list = h("div", { class: "stack" });
  const after = h("div", {}, loading());
  const errors = errorSlot();

  /** @param {AbortSignal} loadSignal */
  async function load(loadSignal) {
    /** @type {Waiting[]} */
    const requests = await get("requests", loadSignal);
    reconcile(list, "section", requests, (each) => each.id, draw);
    const how = () => h("p", {}, "Traffic waits here under ", code("default: ask"), ", or a rule under ", code("ask"), ".");
    update(after, requests.length, () => requests.length === 0 && h("div", { class: "card" }, empty("check", "Nothing waits for an answer", how())));
  }

  // Each answer takes a dialog that repeats the request: the list may move under a click.
  /** @param {HTMLElement} card @param {Waiting} waiting */
  function draw(card, waiting) {
    card.className = "card request";
    const unavailable = lacks("approve");
    const bound = key.policy ? "This key is bound to a policy, so it can open nothing beyond that." : null;
    update(card, waiting.id, () => [
      describe(waiting),
      h(
        "footer",
        {},
        button("Reject", () => reject(waiting), { unavailable }),
        button("Approve", () => approve(waiting), { kind: "primary", unavailable: unavailable ?? bound }),
      ),
    ]);
  }

  /** @param {Waiting} waiting */
  function approve(waiting) {
    /** @type {[string, string][]} */
    const once = waiting.reason === null ? [["once", "Only this once"]] : [];
    const term = select([...once, ...(waiting.grant ? TERMS : [])]);
    const hint = waiting.grant ? `A yes that lasts grants ${waiting.grant}` : undefined;
    const submit = async () => {
      const json = term.value === "once" ? { once: true } : { seconds: Number(term.value) || null };
      await request("POST", path`requests/${waiting.id}/approve`, { json });
      toast("It is approved.");
      refresh();
    };
    ask({ title: "Approve this request?", content: [describe(waiting), field("For how long", term, hint)], verb: "Approve", submit, wide: true });
  }

  /** @param {Waiting} waiting */
  function reject(waiting) {
    const reason = h("input", { type: "text", maxlength: 300 });
    const submit = async () => {
      await request("POST", path`requests/${waiting.id}/reject`, { json: { reason: reason.value } });
      toast("It is rejected.");
      refresh();
    };
    ask({ title: "Reject this request?", content: [describe(waiting), field("Reason", reason, "The sandbox reads it.")], verb: "Reject", submit, wide: true });
  }

  const refresh = poll(signal, REFRESH_MS, load, errors.show);
  return h("div", { class: "stack" }, pageHead("Requests", "Traffic that waits for a person. Nothing of it has left the gateway."), errors.element, list, after);
}

/** @param {Waiting} waiting */
function describe({ sandbox, name, owner, target, askedAt, reason, query, headers, body, credential, truncated }) {
  return h(
    "div",
    { class: "stack asked" },
    h("h2", {}, code(target)),
    facts([
      ["Sandbox", h("span", {}, h("a", { href: `#/${path`sandboxes/${sandbox}`}` }, name ?? sandbox), ` of ${owner}`)],
      ["Asked", new Date(askedAt).toLocaleString()],
      ["It says", reason],
      ["Query", query && code(query)],
      ["Headers", headers && h("pre", {}, headers)],
      ["Body", body && h("pre", {}, body)],
      ["Credential", credential],
    ]),
    truncated && notice("warn", "The request has more than is shown here."),
  );
}
