// Who did what.

import { findSandboxes, get, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { clock } from "../lib/format.js";
import { listing, titled } from "../ui/listing.js";
import { badge, code, pageHead, searchBox } from "../ui/widgets.js";

/** @typedef {{time: string, key: string, owner: string, action: string, sandbox?: string, status: number, detail?: {sandbox?: string, name?: string}}} Action */

const SEARCHED = 5000;
const TYPING_PAUSE_MS = 300;

/** @param {AbortSignal} signal */
export function auditPage(signal) {
  let typing = 0;
  const search = searchBox("Filter by key, action or sandbox", () => {
    clearTimeout(typing);
    typing = setTimeout(refresh, TYPING_PAUSE_MS);
  });
  const { element, refresh } = listing(signal, {
    label: "Audit",
    columns: [["Action"], ["By", "snug"], ["Outcome", "snug"], ["Time", "snug"]],
    none: `None of the last ${SEARCHED.toLocaleString()} entries matches.`,
    async load(loadSignal) {
      /** @type {Action[]} */
      const actions = await get(withQuery("audit", { limit: SEARCHED }), loadSignal);
      const wanted = search.value.trim().toLowerCase();
      const { sandboxes } = await findSandboxes({ search: wanted }, loadSignal);
      const names = new Map(sandboxes.map(({ sandboxID, name }) => [sandboxID, name]));
      // One that has ended is named by the entry of its creation.
      for (const { sandbox, detail } of actions) {
        if (sandbox && detail?.sandbox === sandbox && detail.name) names.set(sandbox, detail.name);
      }
      const named = actions.toReversed().map((each) => ({ ...each, name: names.get(each.sandbox ?? "") }));
      return named.filter((each) => JSON.stringify(Object.values(each)).toLowerCase().includes(wanted));
    },
    cells: ({ time, key, owner, action, sandbox, name, status, detail }) => [
      titled(code(action), sandbox && `sandbox ${name ? `${name} (${sandbox})` : sandbox}`, ...factsOf(detail).filter((fact) => fact !== `sandbox: ${sandbox}`)),
      h("span", { class: "nowrap" }, code(key), h("div", { class: "under" }, `of ${owner}`)),
      badge(status === 0 ? "damaged" : status < 400 ? "done" : `${status < 500 ? "refused" : "failed"} (${status})`, status > 0 && status < 400 ? "allow" : "deny"),
      h("span", { class: "muted nowrap" }, clock(time)),
    ],
  });
  const head = pageHead("Audit", [`Who did what, newest first. Here are the last ${SEARCHED.toLocaleString()} entries; `, code("postern audit"), " has the rest."]);
  return h("div", { class: "stack" }, head, h("div", { class: "card" }, h("div", { class: "toolbar" }, search, h("span")), element));
}

/** Each of a detail's values that is set, after its name. @param {unknown} value @returns {string[]} */
function factsOf(value, name = "") {
  if (value === null || value === undefined) return [];
  if (Array.isArray(value)) return value.length > 0 ? [`${name}: ${value.map((each) => (typeof each === "string" ? each : JSON.stringify(each))).join(", ")}`] : [];
  if (typeof value === "string" && /^\d{4}-\d\d-\d\dT[\d:.]+Z$/.test(value)) return [`${name}: ${clock(value)}`];
  if (typeof value !== "object") return [name ? `${name}: ${value}` : String(value)];
  return Object.entries(value).flatMap(([inner, each]) => factsOf(each, name ? `${name}.${inner}` : inner));
}
