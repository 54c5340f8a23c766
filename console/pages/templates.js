// Templates, and the builds that are running.

import { getAll, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { bytes, clock, MIB } from "../lib/format.js";
import { lacks } from "../lib/key.js";
import { deleteButton, listing, titled } from "../ui/listing.js";
import { card, code, pageHead } from "../ui/widgets.js";

/** @typedef {{cpuCount: number, memoryMB: number}} Machine */
/** @typedef {Machine & {name: string, source: string, createdAt: string | null}} Template */
/** @typedef {Machine & {id: string, template: string, owner: string, startedAt: string, deadline: string}} Build */

/** @param {Machine} machine */
const size = ({ cpuCount, memoryMB }) => `${cpuCount} vCPU, ${bytes(memoryMB * MIB)}`;

/** @param {AbortSignal} signal */
export function templatesPage(signal) {
  const unavailable = lacks("create");
  const builds = listing(signal, {
    label: "Running builds",
    columns: [["Build"], ["Machine"], ["Ends by", "labelled"], ["Actions", "unseen snug"]],
    none: "No build is running.",
    load: (loadSignal) => /** @type {Promise<Build[]>} */ (getAll("builds", loadSignal)),
    cells: (build, refresh) => [
      titled(build.template, code(build.id), `of ${build.owner}`, `since ${clock(build.startedAt)}`),
      size(build),
      clock(build.deadline),
      deleteButton({ verb: "Stop", what: `the build of ${build.template}`, loss: "The template stays as it was.", route: path`builds/${build.id}`, unavailable }, refresh),
    ],
  });
  const loss = "Sandboxes that were made from it run on.";
  const templates = listing(signal, {
    label: "Templates",
    columns: [["Template"], ["Machine"], ["Built", "labelled"], ["Actions", "unseen snug"]],
    none: "There are no templates.",
    load: (loadSignal) => /** @type {Promise<Template[]>} */ (getAll("templates", loadSignal)),
    cells: (template, refresh) => [
      titled(template.name, template.source),
      size(template),
      template.createdAt ? clock(template.createdAt) : "At its first use",
      template.createdAt !== null && deleteButton({ verb: "Delete", what: `the template ${template.name}`, loss, route: path`templates/${template.name}`, unavailable }, refresh),
    ],
  });
  const head = pageHead("Templates", ["What sandboxes start from. ", code("postern template build"), " makes one, as does a named snapshot."]);
  return h("div", { class: "stack" }, head, h("div", { class: "card" }, templates.element), card("Running builds", null, builds.element));
}
