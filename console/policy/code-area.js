// A text area for YAML, with line numbers, colours and messages beside the lines that they concern.
// The text area is transparent, and lies over a coloured copy of its text.

import { assign, fill, h } from "../lib/dom.js";

/** @typedef {{line: number, tone: "bad" | "warn", message: string}} Mark */

/** Longer texts go without colours, which would slow typing. */
const MAX_COLOURED_LINES = 1500;
const MAX_MARKS = 100;
const TOKEN = /(?<comment>(?<!\S)#.*)|(?<string>"(?:[^"\\\n]|\\.)*"|'[^'\n]*')|(?<key>(?<![\w./:$-])[\w$-]+(?=:(?:\s|$)))/gm;

/** @param {string} label @param {() => void} onEdit */
export function codeArea(label, onEdit) {
  const [numbers, copy, marks] = [h("pre", { class: "numbers" }), h("pre", { class: "copy" }), h("div", { class: "marks" })];
  for (const decoration of [numbers, copy, marks]) assign(decoration, { "aria-hidden": "true" });
  const input = h("textarea", {
    "aria-label": label,
    wrap: "off",
    spellcheck: "false",
    autocapitalize: "off",
    autocomplete: "off",
    onkeydown: keepIndent,
    oninput() {
      paint();
      onEdit();
    },
  });
  const element = h("div", { class: "code-area" }, numbers, h("div", { class: "sheet" }, marks, copy, input));
  const lines = () => input.value.split("\n");

  function paint() {
    const count = lines().length;
    numbers.textContent = Array.from({ length: count }, (_, index) => index + 1).join("\n");
    copy.replaceChildren(...(count > MAX_COLOURED_LINES ? [input.value] : coloured(input.value)), "\n");
    // The frame around it scrolls, so that the copy moves with it.
    input.scrollTo(0, 0);
  }

  /** Tab is left alone, to move the focus. @param {KeyboardEvent} event */
  function keepIndent(event) {
    if (event.key !== "Enter" || event.isComposing || input.readOnly) return;
    const before = input.value.slice(0, input.selectionStart);
    const line = before.slice(before.lastIndexOf("\n") + 1);
    const indent = " ".repeat(line.length - line.trimStart().length + (line.endsWith(":") ? 2 : 0));
    // Unlike setting the value, this can be undone.
    if (document.execCommand("insertText", false, `\n${indent}`)) event.preventDefault();
  }

  return {
    element,
    input,
    /** @param {string} text */
    setText(text) {
      input.value = text;
      paint();
    },
    /** @param {Mark[]} found The first for a line is the one shown. */
    mark(found) {
      const text = lines();
      const placed = found.slice(0, MAX_MARKS).map((each) => ({ ...each, line: Math.min(each.line, text.length) }));
      const drawn = [...new Map(placed.reverse().map((each) => [each.line, each])).values()].map(({ line, tone, message }) => {
        const mark = h("div", { class: `mark ${tone}`, "data-line": line }, message);
        mark.style.setProperty("--line", String(line - 1));
        mark.style.setProperty("--length", String(text[line - 1].length));
        return mark;
      });
      fill(marks, drawn);
    },
    /** @param {number} line @param {number} column Both from 1; columns count characters. */
    goTo(line, column) {
      const text = lines();
      const start = text.slice(0, line - 1).reduce((length, each) => length + each.length + 1, 0);
      const at = start + Array.from(text[line - 1] ?? "").slice(0, column - 1).join("").length;
      input.focus({ preventScroll: true });
      input.setSelectionRange(at, at);
      element.scrollIntoView({ block: "nearest" });
      element.scrollTo(0, line * parseFloat(getComputedStyle(input).lineHeight) - element.clientHeight / 2);
    },
  };
}

/** @param {string} text */
function coloured(text) {
  /** @type {(Node | string)[]} */
  const parts = [];
  let done = 0;
  for (const { 0: token, index, groups = {} } of text.matchAll(TOKEN)) {
    const span = h("span", { class: Object.keys(groups).find((kind) => groups[kind]) });
    span.textContent = token;
    parts.push(text.slice(done, index), span);
    done = index + token.length;
  }
  return [...parts, text.slice(done)];
}
