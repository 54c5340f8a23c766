// The live table of egress decisions.

import { listSandboxes, path } from "../lib/api.js";
import { assign, h, reconcile, update } from "../lib/dom.js";
import { clock, counted } from "../lib/format.js";
import { cannotWiden } from "../lib/key.js";
import { poll, within } from "../lib/live.js";
import { nameOf } from "../lib/types.js";
import { icon } from "../ui/icons.js";
import { badge, button, card, choice, code, empty, errorSlot, loading, searchBox, table } from "../ui/widgets.js";
import { offerRule } from "./allow.js";
import { follow } from "./feed.js";

/** @typedef {import("../lib/types.js").Decision} Decision */
/** @typedef {import("./feed.js").Entry} Entry */

const REDRAW_MS = 200;
const NAMES_MS = 3000;
const ROUTINE = /^(completed|closed|\w+: (answered|no records))$/;
const VERDICTS = { allow: "allowed", ask: "asked", deny: "denied", observe: "observed" };

/** For each rule that was added from here, the time of the last denial that it answers. @type {Map<string, string>} */
const answered = new Map();

/**
 * @param {AbortSignal} signal
 * @param {{sandbox?: import("../lib/types.js").Sandbox, brief?: boolean}} options Without a sandbox, those of all.
 */
export function decisions(signal, { sandbox, brief }) {
  const most = brief ? 7 : 200;
  /** Of the sandboxes that still exist. */
  let names = new Map(sandbox ? [[sandbox.sandboxID, nameOf(sandbox)]] : []);
  let timer = 0;
  let following = within(signal);
  const search = searchBox(sandbox ? "Filter by target or rule" : "Filter by target, rule or sandbox", () => draw());
  const deniedOnly = h("input", { type: "checkbox", onchange: () => (feed = start()) });
  const paused = h("input", { type: "checkbox", onchange: () => draw() });
  const [status, after, rows] = [h("span"), h("div", {}, loading()), h("tbody")];
  const errors = errorSlot();
  /** @type {[string, string?][]} */
  const columns = [["Verdict", "snug"], ["Target"], ["Time", "optional snug"], ["Actions", "unseen snug"]];
  if (!sandbox) columns.splice(2, 0, ["Sandbox", "optional"]);
  const listing = table("Decisions", columns, rows);
  assign(listing, { class: "folding decisions", hidden: true });

  function start() {
    following.abort();
    following = within(signal);
    return follow(following.signal, { sandbox: sandbox?.sandboxID, denied: deniedOnly.checked }, drawSoon);
  }

  function drawSoon() {
    timer ||= setTimeout(() => {
      timer = 0;
      if (!paused.checked) draw();
    }, REDRAW_MS);
  }

  function draw() {
    const wanted = search.value.trim().toLowerCase();
    /** @param {Entry} entry */
    const matches = ({ latest }) => [latest.target, latest.rule, names.get(latest.sandbox), latest.sandbox].join(" ").toLowerCase().includes(wanted);
    const entries = [...feed.entries.values()].reverse().filter(matches);
    reconcile(rows, "tr", entries.slice(0, most), (entry) => entry.key, drawRow);
    listing.hidden = entries.length === 0;
    errors.show(feed.error);
    const state = paused.checked ? "paused" : feed.state === "lost" ? "reconnecting" : feed.state;
    update(status, state, () => badge(state, state === "live" ? "running" : "stopped"));
    const isFiltered = wanted !== "" || deniedOnly.checked;
    update(after, [entries.length === 0, entries.length > most, isFiltered, feed.missed, feed.state], () => {
      if (entries.length > 0) return !brief && footnote(entries.length > most && most, feed.missed);
      if (feed.state === "connecting") return loading();
      if (isFiltered) return empty("network", "Nothing matches", h("p", {}, "New decisions that match appear here as they are made."));
      return empty("network", "No traffic yet", h("p", {}, "Each lookup, connection and request appears here as it is decided."));
    });
  }

  /** @param {HTMLElement} row @param {Entry} entry */
  function drawRow(row, { latest, count }) {
    const name = names.get(latest.sandbox);
    const isAnswered = Date.parse(latest.time) <= Date.parse(answered.get(ruleKey(latest)) ?? "");
    if (!row.hasChildNodes()) {
      const owner = !sandbox && h("td", { class: "optional" });
      row.append(h("td", {}, badge(VERDICTS[latest.verdict], latest.verdict)), h("td"), owner || "");
      row.append(h("td", { class: "optional muted nowrap" }), h("td", { class: "end" }));
    }
    // Cell by cell, so that a repeated denial does not replace the button under the pointer.
    const cells = [...row.children];
    update(cells[1], [latest.outcome, latest.status, count], () => describe(latest, count));
    if (!sandbox) {
      update(cells[2], [name], () => (name ? h("a", { href: path`#/sandboxes/${latest.sandbox}/network` }, name) : h("span", { class: "muted" }, code(latest.sandbox))));
    }
    update(cells[cells.length - 2], latest.time, () => clock(latest.time));
    update(cells[cells.length - 1], [isAnswered, name], () => {
      if (!latest.suggestion) return null;
      if (isAnswered) return h("span", { class: "done nowrap" }, icon("check"), "Rule added");
      const unavailable = cannotWiden() ?? (name ? null : "This sandbox no longer exists.");
      const label = `Allow ${latest.target}`;
      return button("Allow…", () => offerRule(latest, () => markAnswered(latest)), { kind: "small", label, unavailable });
    });
  }

  /** @param {Decision} decision */
  function markAnswered(decision) {
    const alike = [...feed.entries.values()].findLast(({ latest }) => ruleKey(latest) === ruleKey(decision));
    answered.set(ruleKey(decision), (alike?.latest ?? decision).time);
    draw();
  }

  /** @param {AbortSignal} loadSignal */
  async function loadNames(loadSignal) {
    const { sandboxes } = await listSandboxes(loadSignal);
    names = new Map(sandboxes.map((each) => [each.sandboxID, nameOf(each)]));
    drawSoon();
  }

  let feed = start();
  if (!sandbox) poll(signal, NAMES_MS, loadNames, () => {});
  if (sandbox && brief) {
    const all = h("a", { href: path`#/sandboxes/${sandbox.sandboxID}/network` }, "View all");
    return card("Network", [status, all], errors.element, listing, after);
  }
  const toolbar = h("div", { class: "toolbar" }, search, choice(deniedOnly, "Denied only"), choice(paused, "Pause"), status);
  return h("div", { class: "card" }, toolbar, errors.element, listing, after);
}

/** @param {Decision} decision */
function ruleKey({ sandbox, suggestion }) {
  return `${sandbox} ${suggestion}`;
}

/** @param {Decision} decision @param {number} count */
function describe({ target, layer, rule, credential, status, outcome, verdict }, count) {
  const isRoutine = ROUTINE.test(outcome ?? "") || (verdict === "deny" && rule === "default");
  const parts = [
    rule === "default" ? (verdict === "allow" ? "by default" : "no rule allows it") : `rule: ${rule}`,
    credential && `credential: ${credential}`,
    status && `status ${status}`,
    !isRoutine && outcome,
    count > 1 && counted(count, "time"),
  ];
  const under = h("div", { class: "under" }, h("span", { class: "layer" }, layer), h("span", {}, parts.filter(Boolean).join(" · ")));
  return [h("code", { class: "target", title: target }, target), under];
}

/** @param {number | false} shown @param {number} missed */
function footnote(shown, missed) {
  const parts = [shown && `The newest ${shown} are shown.`, missed > 0 && `${counted(missed, "decision")} came too fast to show.`];
  return parts.some(Boolean) && h("p", { class: "footnote" }, parts.filter(Boolean).join(" "), " ", code("postern log"), " has the rest.");
}
