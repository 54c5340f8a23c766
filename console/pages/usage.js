// The owner's caps, what is in use, and what has been metered.

import { get } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { bytes, MIB } from "../lib/format.js";
import { isAdmin, key } from "../lib/key.js";
import { poll } from "../lib/live.js";
import { badge, card, errorSlot, facts, loading, notice, pageHead, select, table } from "../ui/widgets.js";

/**
 * @typedef {object} Limits
 * @property {string} owner
 * @property {Record<string, number | null>} caps
 * @property {Record<string, number>} current
 * @property {Record<string, number>} usage
 * @property {Record<string, number>} prices
 * @property {number | null} budget
 */

const REFRESH_MS = 5000;
const NEARLY_FULL = 0.85;

/** @param {number} value */
const plain = (value) => value.toLocaleString([], value < 1 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 2 });

/** @type {[field: string, title: string, format: (value: number) => string][]} */
const CAPS = [
  ["sandboxes", "Sandboxes", plain],
  ["running", "Running", plain],
  ["cpuCount", "vCPUs", plain],
  ["memoryMB", "Memory", (mib) => bytes(mib * MIB)],
  ["storedBytes", "Stored", bytes],
  ["templates", "Templates", plain],
];
const METERS = [
  ["cpuSeconds", "cpuSecond", "Active CPU", "seconds"],
  ["memoryGibSeconds", "memoryGibSecond", "Memory while running", "GiB-seconds"],
  ["storedGibHours", "storedGibHour", "Storage while frozen", "GiB-hours"],
];

/** @param {AbortSignal} signal */
export function usagePage(signal) {
  const body = h("div", { class: "stack slot" }, loading());
  const [chooser, errors] = [h("span"), errorSlot()];
  let { owner } = key;

  /** @param {AbortSignal} loadSignal */
  async function load(loadSignal) {
    /** @type {[Limits, Limits[]]} */
    const [own, all] = await Promise.all([get("limits", loadSignal), isAdmin() ? get("owners", loadSignal) : []]);
    const owners = [...new Set([own, ...all].map((each) => each.owner))];
    const limits = all.find((each) => each.owner === owner) ?? own;
    update(chooser, owners, () => {
      const onchange = () => {
        owner = choice.value;
        refresh();
      };
      const choice = select(owners.map((each) => [each, each]), { "aria-label": "Owner", onchange });
      return owners.length > 1 ? Object.assign(choice, { value: limits.owner }) : badge(own.owner, "plain");
    });
    update(body, limits, () => [
      limits.budget !== null && limits.budget <= 0 && notice("bad", "The budget is spent. Sandboxes stay frozen until an admin adds to it."),
      h("ul", { class: "caps", "aria-label": "Caps" }, CAPS.map(([field, title, format]) => cap(title, limits.current[field], limits.caps[field], format))),
      metered(limits),
    ]);
  }

  const refresh = poll(signal, REFRESH_MS, load, errors.show);
  return h("div", { class: "stack" }, pageHead("Usage", "What an owner's VMs may use, and have used. Guarded commands are not counted.", chooser), errors.element, body, keyCard());
}

/** @param {string} title @param {number} used @param {number | null} most @param {(value: number) => string} format */
function cap(title, used, most, format) {
  const share = most === null ? 0 : used >= most ? 1 : used / most;
  const bar = h("span", { class: share >= NEARLY_FULL && "full" });
  bar.style.width = `${100 * share}%`;
  const limit = h("span", { class: "muted" }, most === null ? " no cap" : ` of ${format(most)}`);
  const figure = h("p", {}, h("span", { class: "reading" }, format(used)), limit);
  return h("li", { class: "card padded" }, h("p", { class: "muted" }, title), figure, h("div", { class: "meter" }, bar));
}

/** @param {Limits} limits */
function metered({ usage, prices, budget }) {
  const rows = METERS.map(([used, price, title, unit]) =>
    h("tr", {}, h("td", {}, title), h("td", {}, `${plain(usage[used])} ${unit}`), h("td", { class: "muted" }, plain(prices[price]))),
  );
  const left = h("span", { class: "muted" }, budget === null ? "No budget is set" : `Budget left: ${plain(Math.max(budget, 0))}`);
  return card("Metered", left, table("Metered use", [["Resource"], ["Used"], ["Unit price"]], h("tbody", {}, rows)));
}

function keyCard() {
  const { name, scopes, expiresAt, policy } = key;
  const stated = facts([
    ["Name", name || null],
    ["Scopes", scopes.join(", ")],
    ["Expires", expiresAt ? new Date(expiresAt).toLocaleString() : "Never"],
    ["Bound to the policy", policy ?? null],
  ]);
  return card("Your key", null, h("div", { class: "padded" }, stated));
}
