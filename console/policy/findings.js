// What a review found: problems, tests, a tried target and the difference that a change makes.

import { h } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { icon } from "../ui/icons.js";
import { badge, code, notice } from "../ui/widgets.js";

/** @typedef {import("../lib/types.js").Review} Review */
/** @typedef {import("../lib/types.js").Change} Change */
/** @typedef {(line: number, column: number) => void} GoTo */

const MAX_LISTED = 100;
/** @type {Record<string, [string, string]>} */
const EFFECTS = {
  opens: ["opens", "allow"],
  closes: ["closes", "deny"],
  credential: ["credential", "observe"],
  unknown: ["may close", "observe"],
  logging: ["logging", "plain"],
};

/**
 * @template Item
 * @param {string} label
 * @param {Item[]} items
 * @param {(item: Item) => HTMLElement} draw
 */
function list(label, items, draw, kind = "findings") {
  const more = items.length > MAX_LISTED && h("li", { class: "muted" }, `And ${items.length - MAX_LISTED} more.`);
  return h("ul", { class: kind, "aria-label": label }, items.slice(0, MAX_LISTED).map(draw), more);
}

/**
 * @param {"bad" | "warn" | "good"} tone
 * @param {{line: number | null, column?: number | null}} place
 * @param {import("../lib/dom.js").Child} text
 * @param {string | null} detail
 * @param {GoTo} [goTo]
 */
function finding(tone, { line, column }, text, detail, goTo) {
  const jump = line !== null && goTo && h("button", { type: "button", class: "link", onclick: () => goTo(line, column ?? 1) }, `Line ${line}`);
  const mark = icon(tone === "good" ? "check" : tone === "bad" ? "cross" : "warning");
  return h("li", { class: tone }, mark, h("div", { class: "grow" }, text, detail && h("span", { class: "hint" }, detail)), jump);
}

/** @param {Review} review @param {GoTo} [goTo] */
export function problems({ error, warnings, rules }, goTo) {
  if (!error && warnings.length === 0) {
    return list("Problems", [rules], (count) => finding("good", { line: null }, `Valid, with ${counted(count, "rule")}.`, null));
  }
  return list("Problems", error ? [error] : warnings, (each) => finding(error ? "bad" : "warn", each, each.message, each.help, goTo));
}

/** Failures first. @param {Review["tests"]} results @param {GoTo} [goTo] */
export function tests(results, goTo) {
  const ordered = results.toSorted((a, b) => Number(!a.failure) - Number(!b.failure));
  return list("Tests", ordered, (test) => {
    const text = h("span", {}, h("span", { class: "unseen" }, test.failure ? "Failed: " : "Passed: "), code(`${test.expected} ${test.target}`));
    return finding(test.failure ? "bad" : "good", test, text, test.failure, goTo);
  });
}

/** @param {import("../lib/types.js").Trial} trial */
export function verdict({ allowed, asks, reasons, suggestion }) {
  return notice(
    allowed ? "good" : "warn",
    h("strong", {}, allowed === null ? "Not a target" : allowed ? "Allowed" : asks ? "Waits for a person" : "Denied"),
    ...reasons.map((reason) => h("p", {}, reason)),
    suggestion && h("p", {}, "This entry would allow it: ", code(suggestion)),
  );
}

/** What someone should know before applying a policy. @param {Review & {testEdits: {added: string[], removed: string[]}}} review */
export function consequences(review) {
  const { diff, tests: results, testEdits, warnings, liftsNarrowing } = review;
  if (!diff) return [];
  const [removed, added] = [diff.removed.concat(testEdits.removed), diff.added.concat(testEdits.added)];
  const failed = results.filter((test) => test.failure);
  const edits = [...removed.map((text) => ["removed", `- ${text}`]), ...added.map((text) => ["added", `+ ${text}`])];
  /** @param {string} title @param {...import("../lib/dom.js").Child} content */
  const part = (title, ...content) => h("section", {}, h("h3", {}, title), content);
  /** @param {string} text */
  const none = (text) => h("p", { class: "muted" }, text);
  return [
    liftsNarrowing && notice("warn", "A bound key has narrowed this sandbox. Giving it a policy of its own lifts that too, which may open more than is listed here."),
    part("Edits", edits.length > 0 ? list("Edits", edits, ([kind, text]) => h("li", { class: kind }, text), "edits") : none("No rule, setting or test changes.")),
    part(
      "Effect on traffic",
      diff.traffic.length > 0 ? list("Effect on traffic", diff.traffic, change) : diff.complete && diff.loosened.length === 0 && none("Nothing opens or closes today."),
      diff.loosened.length > 0 && list("Also allows", diff.loosened, (text) => h("li", {}, badge("opens", "allow"), text)),
      !diff.complete && notice("warn", "The policies are too large to compare in full, so more may open or close."),
    ),
    diff.recorded.length > 0 && part("Recent traffic that would fare differently", list("Recent traffic", diff.recorded, change)),
    warnings.length > 0 && part(counted(warnings.length, "warning"), problems(review)),
    failed.length > 0 && part(`${counted(failed.length, "test")} would fail`, tests(failed)),
  ];
}

/** @param {Change} shift */
function change({ effect, traffic, before, after, count }) {
  const [text, tone] = EFFECTS[effect] ?? [effect, "plain"];
  const detail = `${before} → ${after}${count ? `, seen ${counted(count, "time")}` : ""}`;
  return h("li", {}, badge(text, tone), h("div", { class: "grow" }, code(traffic), h("span", { class: "hint" }, detail)));
}
