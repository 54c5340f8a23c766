// The small parts that every page uses.

import { assign, h, newId, update } from "../lib/dom.js";
import { reasonOf } from "../lib/format.js";
import { icon } from "./icons.js";
import { toast } from "./toast.js";

/** @typedef {import("../lib/dom.js").Child} Child */
/** @typedef {import("./icons.js").Icon} Icon */

/**
 * A button that is busy while its action runs, and reports a failure. One that is unavailable
 * stays focusable, and gives the reason.
 * @param {string} text
 * @param {() => unknown} action
 * @param {{icon?: Icon, kind?: string, label?: string, unavailable?: string | null}} options
 */
export function button(text, action, { icon: name, kind = "", label, unavailable } = {}) {
  const element = h(
    "button",
    {
      type: "button",
      class: `button ${kind}`,
      "aria-label": label,
      "aria-disabled": unavailable && "true",
      title: unavailable ?? (text ? null : label),
      onclick: () => (unavailable ? toast(unavailable, "note") : busy(element, action).catch(report)),
    },
    name && icon(name),
    text,
  );
  return element;
}

/** @param {unknown} error */
export function report(error) {
  toast(reasonOf(error), "bad");
}

/** Runs `action` unless the control is still busy with the last. @param {HTMLElement} control @param {() => unknown} action */
export async function busy(control, action) {
  if (control.hasAttribute("aria-busy")) return;
  assign(control, { "aria-busy": "true" });
  try {
    await action();
  } finally {
    assign(control, { "aria-busy": null });
  }
}

/** @param {string} text @param {string} tone */
export function badge(text, tone = text) {
  return h("span", { class: `badge ${tone}` }, text);
}

/** @param {"bad" | "warn" | "good" | "note" | "locked"} tone @param {...Child} content */
export function notice(tone, ...content) {
  /** @type {Record<typeof tone, Icon>} */
  const icons = { bad: "warning", warn: "warning", good: "check", note: "info", locked: "lock" };
  const role = tone === "bad" ? "alert" : null;
  return h("div", { class: `notice ${tone}`, role }, icon(icons[tone]), h("div", {}, content));
}

/** A place for the last error of something that is tried again and again. */
export function errorSlot() {
  const element = h("div", { class: "slot" });
  /** @param {unknown} error */
  const show = (error) => {
    // The frame already says when the gateway does not answer at all.
    const reason = error && /** @type {{status?: number}} */ (error).status !== 0 ? reasonOf(error) : null;
    update(element, reason, () => reason && notice("bad", reason));
  };
  return { element, show };
}

/** @param {Icon} name @param {string} title @param {...Child} content */
export function empty(name, title, ...content) {
  return h("div", { class: "empty" }, icon(name), h("p", { class: "title" }, title), content);
}

export function loading() {
  return h("p", { class: "loading" }, "Loading…");
}

/** @param {string} title @param {Child | Child[]} tools @param {...Child} content */
export function card(title, tools, ...content) {
  const id = newId();
  const head = h("header", {}, h("h2", { id }, title), h("div", { class: "tools" }, tools));
  return h("section", { class: "card", "aria-labelledby": id }, head, content);
}

/** @param {string} title @param {Child | Child[]} lead @param {...Child} tools */
export function pageHead(title, lead, ...tools) {
  const text = h("div", {}, h("h1", {}, title), h("p", { class: "muted" }, lead));
  return h("header", { class: "page-head" }, text, h("div", { class: "tools" }, tools));
}

/**
 * @param {string} label
 * @param {[heading: string, classes?: string][]} columns A heading of class `unseen` is for screen readers.
 * @param {HTMLElement} body
 */
export function table(label, columns, body) {
  const headings = columns.map(([text, classes]) => h("th", { scope: "col", class: classes }, h("span", {}, text)));
  return h("table", { "aria-label": label }, h("thead", {}, h("tr", {}, headings)), body);
}

/** @param {string} label @param {HTMLElement} control @param {string} [hint] */
export function field(label, control, hint) {
  const [id, hintId] = [newId(), newId()];
  assign(control, { id, "aria-describedby": hint && hintId });
  const note = hint && h("p", { id: hintId, class: "hint" }, hint);
  return h("div", { class: "field" }, h("label", { for: id }, label), control, note);
}

/** @param {HTMLInputElement} input @param {string} label @param {string} [hint] */
export function choice(input, label, hint) {
  return h("label", { class: "choice" }, input, h("span", {}, label, hint && h("span", { class: "hint" }, hint)));
}

/** @param {[value: string, text: string][]} options @param {import("../lib/dom.js").Attributes} attributes */
export function select(options, attributes = {}) {
  return h("select", attributes, options.map(([value, text]) => h("option", { value }, text)));
}

/** @param {string} label @param {() => void} oninput */
export function searchBox(label, oninput) {
  return h("input", { type: "search", "aria-label": label, placeholder: label, spellcheck: "false", oninput });
}

/** @param {[term: string, value: Child][]} entries */
export function facts(entries) {
  const stated = entries.filter(([, value]) => value !== null && value !== false);
  return h("dl", { class: "facts" }, stated.flatMap(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]));
}

/** The length of a grant, in seconds; empty for no end. @type {[string, string][]} */
export const TERMS = [
  ["", "As long as the sandbox lasts"],
  ["600", "10 minutes"],
  ["3600", "An hour"],
  ["86400", "A day"],
];

/** @param {string} text */
export function code(text) {
  return h("code", {}, text);
}

/**
 * Gives controls the values that they had when the browser comes back to this page.
 * @param {(HTMLInputElement | HTMLSelectElement)[]} controls
 * @param {string} [address] Replaces one that names a value, once that may be untrue.
 */
export function keepInHistory(controls, address) {
  const property = (/** @type {{type: string}} */ control) => (control.type === "checkbox" ? "checked" : "value");
  const keep = () => history.replaceState(controls.map((control) => Reflect.get(control, property(control))), "", address);
  for (const [index, control] of controls.entries()) {
    if (history.state) Reflect.set(control, property(control), history.state[index]);
    control.addEventListener("input", keep);
  }
}
