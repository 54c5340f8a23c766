// A sandbox's jobs. Asking for them wakes it and counts as use, so it takes a click.

import { get, path, post } from "../lib/api.js";
import { assign, fill, h } from "../lib/dom.js";
import { bytes, clock } from "../lib/format.js";
import { lacks } from "../lib/key.js";
import { isGuard } from "../lib/types.js";
import { titled } from "../ui/listing.js";
import { badge, button, card, code, empty, table } from "../ui/widgets.js";

/** @typedef {{id: number, command: string, user: string, state: string, exitCode: number | null, startedAt: string, outputBytes: number}} Job */

/** @param {import("../pages/sandbox.js").Watched} watched */
export function jobsCard(watched) {
  const { sandboxID: id } = watched.current;
  if (isGuard(watched.current)) return h("div", { class: "card" }, empty("terminal", "No jobs", h("p", {}, "A guarded command has none.")));
  const body = h("div", {}, h("p", { class: "padded muted" }, "Commands that run on by themselves. Listing them wakes the sandbox."));

  async function load() {
    /** @type {Job[]} */
    const jobs = await get(path`sandboxes/${id}/jobs`);
    const listed = assign(table("Jobs", [["Job"], ["State", "snug"], ["Actions", "unseen snug"]], h("tbody", {}, jobs.toReversed().map(row))), { class: "folding listing" });
    const when = h("p", { class: "footnote" }, `As of ${clock(Date.now())}. `, code(`postern attach ${id} JOB`), " prints a job's output.");
    fill(body, jobs.length > 0 ? listed : h("p", { class: "padded muted" }, "It has none."), when);
    watched.refresh();
  }

  /** @param {Job} job */
  function row({ id: job, command, user, state, exitCode, startedAt, outputBytes }) {
    const stop = () => post(path`sandboxes/${id}/jobs/${job}/stop`).then(load);
    return h(
      "tr",
      {},
      h("td", {}, titled(code(command), `job ${job}`, `as ${user}`, clock(startedAt), `${bytes(outputBytes)} of output`)),
      h("td", {}, state === "running" ? badge(state) : badge(state === "exited" ? `exited with ${exitCode}` : state.replace("_", " "), exitCode === 0 ? "plain" : "deny")),
      h("td", { class: "end" }, state === "running" && button("Stop", stop, { kind: "small", label: `Stop job ${job}` })),
    );
  }

  return card("Jobs", button("List jobs", load, { kind: "small", unavailable: lacks("exec") }), body);
}
