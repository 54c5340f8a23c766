// The table of egress decisions: a search of the log that goes on live.

import { ApiError, path } from "../lib/api.js";
import { assign, h, reconcile, update } from "../lib/dom.js";
import { bytes, clock, counted } from "../lib/format.js";
import { cannotGrant } from "../lib/key.js";
import { within } from "../lib/live.js";
import { ask } from "../ui/dialog.js";
import { icon } from "../ui/icons.js";
import { badge, button, card, choice, code, empty, errorSlot, facts, keepInHistory, loading, searchBox, select, table } from "../ui/widgets.js";
import { offerGrant } from "./allow.js";
import { follow, MAX_ENTRIES } from "./feed.js";

/** @typedef {import("../lib/types.js").Decision} Decision */
/** @typedef {import("./feed.js").Entry} Entry */

const REDRAW_MS = 200;
const TYPING_PAUSE_MS = 300;
const ROUTINE = /^(completed|closed|\w+: (answered|no records))$/;
const VERDICTS = { allow: "allowed", ask: "asked", deny: "denied", observe: "observed" };
/** @type {[string, string][]} */
const PERIODS = [["3600000", "Last hour"], ["86400000", "Last 24 hours"], ["604800000", "Last 7 days"], ["", "Any time"]];

/** Its value is in milliseconds, or empty. @param {string} chosen @param {() => void} onchange */
export function periods(chosen, onchange) {
  return Object.assign(select(PERIODS, { "aria-label": "Period", onchange }), { value: chosen });
}

/**
 * @param {AbortSignal} signal
 * @param {{sandbox?: import("../lib/types.js").Sandbox, host?: string, withinMs?: string, brief?: boolean}} options Without a sandbox, those of all.
 */
export function decisions(signal, { sandbox, host, withinMs, brief }) {
  /** For each entry that was allowed from here, the time of its last denial. @type {Map<string, string>} */
  const allowed = new Map();
  let [timer, typing] = [0, 0];
  let following = within(signal);
  /** @type {string[]} */
  let shownKeys = [];
  // Counting all of a long log takes seconds, so that waits for a search.
  let isPeriodChosen = withinMs !== undefined;
  const period = periods(withinMs ?? (sandbox || host ? "" : PERIODS[0][0]), () => {
    isPeriodChosen = true;
    restart();
  });
  const typed = () => {
    if (!isPeriodChosen) period.value = "";
    clearTimeout(typing);
    typing = setTimeout(restart, TYPING_PAUSE_MS);
  };
  const [text, hostBox, sandboxBox] = ["Target or rule", "Host", "Sandbox"].map((label) => searchBox(label, typed));
  hostBox.value = host ?? "";
  const deniedOnly = h("input", { type: "checkbox", onchange: restart });
  const paused = h("input", { type: "checkbox", onchange: () => draw() });
  const [status, after, rows] = [h("span"), h("div", {}, loading()), h("tbody", { onpointerleave: drawSoon })];
  const errors = errorSlot();
  /** @type {[string, string?][]} */
  const columns = [["Verdict", "snug"], ["Target"], ["Time", "snug"], ["Actions", "unseen snug"]];
  if (!sandbox) columns.splice(2, 0, ["Sandbox"]);
  const listing = table("Decisions", columns, rows);
  assign(listing, { class: "folding decisions", hidden: true });

  function start() {
    following.abort();
    following = within(signal);
    const filter = { text: text.value.trim(), host: hostBox.value.trim(), sandbox: sandbox?.sandboxID ?? sandboxBox.value.trim() };
    return follow(following.signal, { ...filter, denied: deniedOnly.checked, withinMs: period.value }, drawSoon);
  }

  function restart() {
    feed = start();
    draw();
  }

  function drawSoon() {
    timer ||= setTimeout(() => {
      timer = 0;
      if (!paused.checked) draw();
    }, REDRAW_MS);
  }

  function draw() {
    // Rows keep their places under the pointer, so that a click meets the one that it was aimed at.
    const isHeld = rows.matches(":hover") && shownKeys.every((key) => feed.entries.has(key));
    const newest = [...feed.entries.keys()].reverse();
    shownKeys = [...new Set([...(isHeld ? shownKeys : []), ...newest])].slice(0, brief ? 7 : MAX_ENTRIES);
    reconcile(rows, "tr", shownKeys.flatMap((key) => feed.entries.get(key) ?? []), (entry) => entry.key, drawRow);
    listing.hidden = shownKeys.length === 0;
    const refusal = feed.error instanceof ApiError && [400, 404].includes(feed.error.status) && feed.error.status;
    errors.show(refusal === 404 && !sandbox ? new Error(`No sandbox has had the name or id ${sandboxBox.value.trim()}. Give it whole.`) : feed.error);
    const state = paused.checked ? "paused" : refusal ? "stopped" : feed.state === "lost" ? "reconnecting" : feed.state;
    update(status, state, () => badge(state, state === "live" ? "running" : "stopped"));
    const isFiltered = [text, hostBox, sandboxBox].some((box) => box.value.trim() !== "") || deniedOnly.checked;
    update(after, [listing.hidden, isFiltered, hostBox.value, period.value, feed.missed, feed.state, feed.isCut, feed.isExact], () => {
      if (!listing.hidden) return !brief && footnote(feed);
      if (feed.state !== "live") return feed.state === "connecting" && loading();
      const when = period.value ? ` in the ${period.selectedOptions[0].text.toLowerCase()}` : "";
      const name = hostBox.value.trim();
      const below = /^[^*:]+$/.test(name) && h("p", {}, "A host must match whole. ", code(`*.${name}`), " finds the names below it.");
      if (isFiltered) return empty("network", `Nothing matches${when}`, below || h("p", {}, "New decisions that match appear here as they are made."));
      return empty("network", `No traffic${when || " yet"}`, h("p", {}, "Each lookup, connection and request appears here as it is decided."));
    });
  }

  /** @param {HTMLElement} row @param {Entry} entry */
  function drawRow(row, { key, latest, count }) {
    const isAllowed = allowed.get(key) === latest.time;
    if (!row.hasChildNodes()) {
      const owner = !sandbox && h("td", {}, h("a", { href: path`#/sandboxes/${latest.sandbox}/network` }, latest.name ?? code(latest.sandbox)));
      row.append(h("td", {}, badge(VERDICTS[latest.verdict], latest.verdict)), h("td"), owner || "", h("td", { class: "muted nowrap" }));
      const open = () => showDetails(feed.entries.get(key));
      row.append(h("td", { class: "end" }, h("div", { class: "tools nowrap" }, h("span"), button("", open, { icon: "info", kind: "small quiet", label: `Details of ${latest.target}` }))));
    }
    // Cell by cell, so that a repeated denial does not replace the button under the pointer.
    const cells = [...row.children];
    update(cells[1], [latest.outcome, latest.status, count], () => describe(latest, count));
    update(cells[cells.length - 2], latest.time, () => clock(latest.time));
    update(/** @type {Element} */ (row.querySelector(".end .tools > span")), isAllowed, () => {
      // No grant opens an internal address.
      if (!latest.suggestion || latest.rule === "internal") return null;
      if (isAllowed) return h("span", { class: "done nowrap" }, icon("check"), "Allowed now");
      const done = () => {
        allowed.set(key, feed.entries.get(key)?.latest.time ?? "");
        draw();
      };
      return button("Allow…", () => offerGrant(latest, done), { kind: "small", label: `Allow ${latest.target}`, unavailable: cannotGrant() });
    });
  }

  if (!sandbox) keepInHistory([text, hostBox, sandboxBox, period, deniedOnly], "#/network");
  let feed = start();
  if (sandbox && brief) {
    const all = h("a", { href: path`#/sandboxes/${sandbox.sandboxID}/network` }, "View all");
    return card("Network", [status, all], errors.element, listing, after);
  }
  const filters = [text, hostBox, !sandbox && sandboxBox, period, choice(deniedOnly, "Denied only"), choice(paused, "Pause")];
  return h("div", { class: "card" }, h("div", { class: "toolbar filters" }, filters, status), errors.element, listing, after);
}

/** @param {Entry} [entry] */
function showDetails(entry) {
  if (!entry) return;
  const { latest, count, bytesUp, bytesDown } = entry;
  const stated = facts([
    ["Target", code(latest.target)],
    ["Verdict", `${VERDICTS[latest.verdict]}, ${count > 0 ? counted(count, "time") : "still open"}`],
    ["Rule", latest.rule],
    ["Traffic", `${bytes(bytesUp)} sent, ${bytes(bytesDown)} received`],
    ["Sandbox", `${latest.name ?? latest.sandbox} of ${latest.owner ?? "an unknown owner"}`],
    ["Made by the key", latest.key ?? null],
    ["Secret", latest.secret ?? null],
    ["Last", new Date(latest.time).toLocaleString()],
    ["Its address", latest.address ?? null],
    ["Its outcome", latest.outcome ?? null],
  ]);
  ask({ title: "Decision", content: [stated], wide: true });
}

/** @param {Decision} decision @param {number} count */
function describe({ target, layer, rule, credential, operation, status, outcome, verdict }, count) {
  const isRoutine = ROUTINE.test(outcome ?? "") || (verdict === "deny" && rule === "default");
  const parts = [
    rule === "default" ? (verdict === "allow" ? "by default" : "no rule allows it") : `rule: ${rule}`,
    credential && `credential: ${credential}`,
    layer === "tcp" && operation && `login: ${operation}`,
    status && `status ${status}`,
    !isRoutine && outcome,
    count > 1 && counted(count, "time"),
  ];
  const under = h("div", { class: "under" }, h("span", { class: "layer" }, layer), h("span", {}, parts.filter(Boolean).join(" · ")));
  return [h("code", { class: "target", title: target }, target), under];
}

/** @param {{isCut: boolean, isExact: boolean, missed: number}} feed */
function footnote({ isCut, isExact, missed }) {
  const parts = [
    isCut && `The newest ${MAX_ENTRIES} are shown, and one that comes back is counted anew. A filter finds older ones, with their full counts.`,
    !isExact && "There were too many to count, or a node did not answer, so counts may be low.",
    missed > 0 && `${counted(missed, "decision")} came too fast to show.`,
  ];
  return parts.some(Boolean) && h("p", { class: "footnote" }, parts.filter(Boolean).join(" "));
}
