// What will end a sandbox unasked, and lifting that.

import { path, post, request } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { clock, duration, relative } from "../lib/format.js";
import { lacks } from "../lib/key.js";
import { toast } from "../ui/toast.js";
import { badge, button } from "../ui/widgets.js";

/** @typedef {import("../lib/types.js").Sandbox} Sandbox */

/** @param {Sandbox} sandbox */
export function stateBadge({ phase, pausedAt }) {
  return badge(pausedAt ? "paused" : phase, phase);
}

/** When it will be deleted, if nobody acts. @param {Sandbox} sandbox */
export function deletionOf({ expiresAt, onTimeout, deadline, waiting }) {
  return expiresAt ?? (onTimeout === "kill" && !waiting ? deadline : null);
}

/** @param {Sandbox} sandbox */
export function liftDeadline({ sandboxID }) {
  return post(path`sandboxes/${sandboxID}/timeout`, { timeout: "never" });
}

/** Each as a term, its text, and what lifts it. @param {Sandbox} sandbox @returns {[string, string, (() => Promise<unknown>)?][]} */
export function endsOf(sandbox) {
  const { deadline, onTimeout, waiting, expiresAt, pausedRetentionSeconds: retention } = sandbox;
  /** @param {string} time */
  const when = (time) => `${relative(time)}, at ${clock(time)}`;
  const fate = onTimeout === "kill" ? "Deleted" : "Frozen";
  const text = waiting ? `${fate} at its deadline, which waits: ${waiting}` : deadline ? `${fate} ${when(deadline)}` : `${fate} at a deadline that starts anew when it wakes`;
  const keep = () => request("PUT", path`sandboxes/${sandbox.sandboxID}/paused-retention`, { json: { pausedRetentionSeconds: null } });
  /** @type {ReturnType<typeof endsOf>} */
  const ends = [onTimeout ? ["Deadline", text, () => liftDeadline(sandbox)] : ["Deadline", "None"]];
  if (retention !== null) ends.push(["When paused", expiresAt ? `Deleted ${when(expiresAt)}` : `Deleted after ${duration(retention)}`, keep]);
  return ends;
}

/** @param {ReturnType<typeof endsOf>[number]} end @param {() => void} done @returns {[string, HTMLElement]} */
export function endFact([term, text, lift], done) {
  const act = async () => {
    await lift?.();
    toast("It is lifted.");
    done();
  };
  const options = { kind: "small", label: `Lift: ${term}`, unavailable: lacks("create") };
  return [term, h("div", { class: "tools" }, h("span", { class: text.startsWith("Deleted") && "doomed" }, text), lift && button("Lift", act, options))];
}
