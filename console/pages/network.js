// The decisions on every sandbox's traffic.

import { h } from "../lib/dom.js";
import { decisions } from "../policy/decisions.js";
import { pageHead } from "../ui/widgets.js";

/** @param {AbortSignal} signal @param {string} [host] */
export function networkPage(signal, host) {
  const head = pageHead("Network", "What your sandboxes try to reach, and what their policies decide.");
  const withinMs = location.hash.split("/")[3];
  return h("div", { class: "stack" }, head, decisions(signal, { host, withinMs }));
}
