// What surrounds every page: the sections, the key, the theme and the state of the connection.

import { gateway, get } from "../lib/api.js";
import { assign, fill, h, update } from "../lib/dom.js";
import { isAdmin, key, lacks, limitedToSandboxes } from "../lib/key.js";
import { icon } from "../ui/icons.js";
import { button, notice } from "../ui/widgets.js";

/** @type {[string, string, import("../ui/icons.js").Icon][]} */
const SECTIONS = [
  ["sandboxes", "Sandboxes", "box"],
  ["requests", "Requests", "check"],
  ["network", "Network", "network"],
  ["hosts", "Hosts", "globe"],
  ["policies", "Policies", "shield"],
  ["secrets", "Secrets", "lock"],
  ["templates", "Templates", "layers"],
  ["volumes", "Volumes", "disk"],
  ["peers", "Private networks", "link"],
  ["keys", "Keys", "key"],
  ["audit", "Audit", "list"],
  ["usage", "Usage", "gauge"],
  ["nodes", "Nodes", "servers"],
];
const THEME_ITEM = "postern.theme";
const THEMES = ["system", "light", "dark"];

/** Why the key cannot use a section, or null. @param {string} section */
export function unavailable(section) {
  if (["audit", "keys", "nodes"].includes(section)) return lacks("admin");
  if (section === "secrets") return lacks("secrets");
  const limit = ["peers", "policies", "templates", "usage", "volumes"].includes(section) ? limitedToSandboxes() : null;
  return (section === "requests" && !lacks("approve") ? null : lacks("read")) ?? limit;
}

export function brand() {
  return h("div", { class: "brand" }, h("img", { src: new URL("../icon.svg", import.meta.url).href, alt: "" }), "Postern");
}

export function restoreTheme() {
  const theme = THEMES.find((each) => each === localStorage.getItem(THEME_ITEM)) ?? "system";
  document.documentElement.dataset.theme = theme;
  return theme;
}

function themeButton() {
  const text = h("span", { class: "roomy" }, `Theme: ${restoreTheme()}`);
  const change = () => {
    localStorage.setItem(THEME_ITEM, THEMES[(THEMES.indexOf(restoreTheme()) + 1) % THEMES.length]);
    fill(text, `Theme: ${restoreTheme()}`);
  };
  return h("button", { class: "button quiet", onclick: change }, icon("contrast"), text);
}

/** @param {AbortSignal} signal @param {() => void} signOut */
export function frame(signal, signOut) {
  const main = h("main", { tabindex: -1 });
  const links = SECTIONS.map(([id, text, name]) => h("a", { href: `#/${id}`, hidden: unavailable(id) !== null }, icon(name), text));
  const toNodes = links[links.length - 1];
  toNodes.hidden = true;
  if (isAdmin()) get("nodes", signal).then((nodes) => (toNodes.hidden = nodes.length === 0), () => {});
  const connection = h("div", { class: "slot connection" });
  const lost = () => notice("bad", "The gateway does not answer, so this page may be out of date. Trying again…");
  gateway.addEventListener("unreachable", () => update(connection, false, lost), { signal });
  gateway.addEventListener("reachable", () => update(connection, true, () => null), { signal });

  const account = h(
    "div",
    { class: "account" },
    h("p", { class: "roomy" }, h("strong", {}, key.owner), h("span", { class: "hint" }, isAdmin() ? "Admin key" : `Scopes: ${key.scopes.join(", ")}`)),
    themeButton(),
    h("button", { class: "button quiet", onclick: signOut }, icon("leave"), h("span", { class: "roomy" }, "Sign out")),
  );
  const element = h(
    "div",
    { class: "frame" },
    button("Skip to the content", () => main.focus(), { kind: "skip" }),
    h("header", { class: "sidebar" }, brand(), h("nav", { "aria-label": "Sections" }, links), account),
    h("div", { class: "content" }, connection, main),
  );
  /** @param {string} section */
  const markSection = (section) => {
    links.forEach((link, index) => assign(link, { "aria-current": SECTIONS[index][0] === section && "page" }));
  };
  return { element, main, markSection };
}
