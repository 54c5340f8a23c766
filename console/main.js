// Starts the console: signs in, then shows the page that the URL's fragment names.

import { ApiError, gateway, get, storedKey, storeKey } from "./lib/api.js";
import { fill, h } from "./lib/dom.js";
import { reasonOf } from "./lib/format.js";
import { setKey } from "./lib/key.js";
import { within } from "./lib/live.js";
import { auditPage } from "./pages/audit.js";
import { brand, frame, restoreTheme, unavailable } from "./pages/frame.js";
import { hostsPage } from "./pages/hosts.js";
import { keysPage } from "./pages/keys.js";
import { networkPage } from "./pages/network.js";
import { nodesPage } from "./pages/nodes.js";
import { peersPage } from "./pages/peers.js";
import { policiesPage, policyPage } from "./pages/policies.js";
import { requestsPage } from "./pages/requests.js";
import { sandboxPage } from "./pages/sandbox.js";
import { sandboxesPage } from "./pages/sandboxes.js";
import { secretsPage } from "./pages/secrets.js";
import { signInPage } from "./pages/sign-in.js";
import { templatesPage } from "./pages/templates.js";
import { usagePage } from "./pages/usage.js";
import { volumesPage } from "./pages/volumes.js";
import { forgetDrafts } from "./policy/editor.js";
import { closeDialogs } from "./ui/dialog.js";
import { clearToasts } from "./ui/toast.js";
import { empty, notice } from "./ui/widgets.js";

/** @typedef {{element: HTMLElement, showTab?: (tab: string | undefined) => void}} Page */

/** @type {Record<string, (signal: AbortSignal) => HTMLElement>} */
const PAGES = {
  audit: auditPage,
  hosts: hostsPage,
  keys: keysPage,
  nodes: nodesPage,
  peers: peersPage,
  policies: policiesPage,
  requests: requestsPage,
  sandboxes: sandboxesPage,
  secrets: secretsPage,
  templates: templatesPage,
  usage: usagePage,
  volumes: volumesPage,
};
const RETRY_MS = 2000;

const app = /** @type {HTMLElement} */ (document.getElementById("app"));
let session = new AbortController();

/** @param {string} [reason] */
function signOut(reason) {
  session.abort();
  storeKey(null);
  closeDialogs();
  clearToasts();
  document.title = "Sign in · Postern";
  fill(app, signInPage(enter, reason)).querySelector("input")?.focus();
}

/** @param {import("./lib/key.js").Key} key */
function enter(key) {
  setKey(key);
  session = new AbortController();
  const { signal } = session;
  const { element, main, markSection } = frame(signal, () => {
    forgetDrafts();
    signOut();
  });
  fill(app, element);
  /** @type {{place: string, page: Page, life: AbortController} | undefined} */
  let shown;

  function route() {
    const [section = "sandboxes", item, tab] = location.hash.split("/").slice(1).filter(Boolean).map(decode);
    const place = `${section}/${item}`;
    closeDialogs();
    if (shown?.place !== place) {
      const isFirst = !shown;
      shown?.life.abort();
      const life = within(signal);
      shown = { place, life, page: pageFor(section, item, life.signal) };
      fill(main, shown.page.element);
      markSection(section);
      document.title = `${main.querySelector("h1")?.textContent ?? "Console"} · Postern`;
      scrollTo(0, 0);
      if (!isFirst) main.focus({ preventScroll: true });
    }
    shown.page.showTab?.(tab);
  }

  addEventListener("hashchange", route, { signal });
  gateway.addEventListener("refused", () => signOut("The key has expired or was revoked."), { signal });
  route();
}

/** @param {string} segment */
function decode(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment;
  }
}

/** @param {string} section @param {string | undefined} item @param {AbortSignal} signal @returns {Page} */
function pageFor(section, item, signal) {
  const reason = unavailable(section);
  if (reason) return { element: empty("lock", "Not available to this key", h("p", {}, reason)) };
  if (section === "sandboxes" && item) return sandboxPage(item, signal);
  if (section === "policies" && item) return { element: policyPage(item, signal) };
  if (section === "network") return { element: networkPage(signal, item) };
  if (Object.hasOwn(PAGES, section)) return { element: PAGES[section](signal) };
  return { element: empty("warning", "There is no such page", h("a", { href: "#/sandboxes" }, "Go to the sandboxes")) };
}

/** Only a refusal of the key drops it. */
function resume() {
  get("key").then(enter, (error) => {
    if (error instanceof ApiError && error.status === 401) return signOut("The key has expired or was revoked.");
    fill(app, h("main", { class: "sign-in" }, brand(), notice("bad", `${reasonOf(error)} Trying again…`)));
    setTimeout(resume, RETRY_MS);
  });
}

restoreTheme();
if (storedKey() === null) signOut();
else resume();
