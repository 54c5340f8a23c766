// Modal forms. The browser keeps the focus inside, and gives it back afterwards.

import { assign, fill, h, newId } from "../lib/dom.js";
import { reasonOf } from "../lib/format.js";
import { busy, notice, report } from "./widgets.js";

/**
 * Shows a form until it is cancelled or `submit` succeeds; a failure shows in the form.
 * @param {object} form
 * @param {string} form.title
 * @param {import("../lib/dom.js").Child[]} form.content
 * @param {string} [form.verb] Without it, there is only something to read.
 * @param {(goTo: (fragment: string) => void) => unknown} [form.submit] Returns `false` to keep the form open.
 * @param {boolean} [form.dangerous] Puts the focus on Cancel.
 * @param {boolean} [form.wide]
 */
export function ask({ title, content, verb, submit, dangerous, wide }) {
  const id = newId();
  const failure = h("div", { class: "slot" });
  const confirm = h("button", { class: `button ${dangerous ? "danger solid" : "primary"}` }, verb);
  const cancel = h("button", { type: "button", class: "button", autofocus: dangerous, onclick: () => dialog.close() }, verb ? "Cancel" : "Close");
  // Someone who has left a slow form is not pulled away from what they went on to.
  /** @param {string} fragment */
  const goTo = (fragment) => void (dialog.open && (location.hash = fragment));
  const attempt = async () => {
    fill(failure);
    // The gateway goes on with what it has been asked.
    fill(cancel, "Continue in the background");
    try {
      if ((await submit?.(goTo)) !== false) dialog.close();
    } finally {
      fill(cancel, "Cancel");
    }
  };
  /** @param {Event} event */
  const onsubmit = (event) => {
    event.preventDefault();
    busy(confirm, attempt).catch((error) => {
      if (!dialog.open) return report(error);
      fill(failure, notice("bad", reasonOf(error))).scrollIntoView({ block: "nearest" });
    });
  };
  const body = h("div", { class: "stack" }, content, failure);
  const form = h("form", { onsubmit }, h("h2", { id }, title), body, h("footer", {}, cancel, verb && confirm));
  const dialog = h("dialog", { "aria-labelledby": id, class: wide && "wide", onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
  return {
    /** @param {string} text */
    setVerb: (text) => fill(confirm, text),
    /** @param {boolean} ready */
    setReady: (ready) => assign(confirm, { disabled: !ready }),
  };
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}
