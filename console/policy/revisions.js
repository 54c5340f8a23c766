// A stored policy's revisions, and going back to one.

import { ApiError, get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { clock } from "../lib/format.js";
import { cannotStore } from "../lib/key.js";
import { ask } from "../ui/dialog.js";
import { listing } from "../ui/listing.js";
import { toast } from "../ui/toast.js";
import { badge, button, card, code } from "../ui/widgets.js";
import { consequences } from "./findings.js";
import { compare, loadSubject, reachOf, writes } from "./subject.js";

/** @typedef {{revision: number, author: string | null, writtenAt: string, current: boolean}} Revision */

/** @param {string} name @param {AbortSignal} signal */
export function revisionsCard(name, signal) {
  /** @param {unknown} error @returns {Revision[] | Promise<never>} */
  const never = (error) => (error instanceof ApiError && error.status === 404 ? [] : Promise.reject(error));
  const { element, refresh } = listing(signal, {
    label: "Revisions",
    columns: [["Revision"], ["By the key"], ["Written"], ["Actions", "unseen snug"]],
    none: "It has never been stored.",
    load: (loadSignal) => /** @type {Promise<Revision[]>} */ (get(path`policies/${name}/revisions`, loadSignal).catch(never)),
    cells: ({ revision, author, writtenAt, current }) => [
      [h("span", { class: "name" }, `${revision} `), current && badge("current", "accent")],
      author === null ? "Not recorded" : code(author),
      clock(writtenAt),
      !current && button("Revert…", () => offer(name, revision), { kind: "small", label: `Revert to ${revision}`, unavailable: cannotStore() }),
    ],
  });
  writes.addEventListener("written", refresh, { signal });
  return card("Revisions", null, element);
}

/** @param {string} name @param {number} revision */
async function offer(name, revision) {
  const [subject, earlier] = await Promise.all([loadSubject({ name }), get(path`policies/${name}/revisions/${revision}`)]);
  const text = JSON.stringify(earlier);
  const [found, reach] = await Promise.all([compare(subject, text), reachOf(subject)]);
  const submit = async () => toast(await reach.apply(text));
  ask({ title: `Go back to revision ${revision}?`, content: [reach.element, ...consequences(found)], verb: "Revert", wide: true, submit });
}
