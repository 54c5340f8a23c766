// Brief news of what an action did. Screen readers announce it.

import { storedKey } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { icon } from "./icons.js";

const MAX_SHOWN = 3;
const GOOD_NEWS_MS = 5000;

/** Bad news stays until it is dismissed. @param {string} text @param {"good" | "bad" | "note"} tone */
export function toast(text, tone = "good") {
  // It would be news of an earlier key's action.
  if (storedKey() === null) return;
  const dismiss = () => element.remove();
  const element = h(
    "div",
    { class: `toast ${tone}` },
    icon(tone === "good" ? "check" : "warning"),
    h("span", {}, text),
    tone === "bad" && h("button", { class: "button quiet small", "aria-label": "Dismiss", onclick: dismiss }, icon("cross")),
  );
  const toasts = /** @type {HTMLElement} */ (document.getElementById("toasts"));
  toasts.append(element);
  if (toasts.childElementCount > MAX_SHOWN) toasts.firstElementChild?.remove();
  if (tone !== "bad") setTimeout(dismiss, GOOD_NEWS_MS);
}

export function clearToasts() {
  document.getElementById("toasts")?.replaceChildren();
}
