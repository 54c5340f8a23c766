// One sandbox: its heading, its actions and its tabs.

import { ApiError, get, path } from "../lib/api.js";
import { assign, fill, h, update, visible } from "../lib/dom.js";
import { lacks } from "../lib/key.js";
import { poll, within } from "../lib/live.js";
import { isGuard, nameOf } from "../lib/types.js";
import { decisions } from "../policy/decisions.js";
import { policyEditor } from "../policy/editor.js";
import { grantsCard, limitsCards } from "../policy/in-force.js";
import { forkButton, freezeOrWake, killButton, snapshotButton } from "../sandbox/actions.js";
import { stateBadge } from "../sandbox/deadlines.js";
import { detailsCard, machineOf } from "../sandbox/details.js";
import { jobsCard } from "../sandbox/jobs.js";
import { metricsCard } from "../sandbox/metrics.js";
import { portsCard } from "../sandbox/ports.js";
import { terminalPanel } from "../sandbox/terminal.js";
import { versionsCard } from "../sandbox/versions.js";
import { code, empty, errorSlot, loading, notice } from "../ui/widgets.js";

/** @typedef {import("../lib/types.js").Sandbox} Sandbox */

/**
 * A sandbox as the page last saw it.
 * @typedef {object} Watched
 * @property {Sandbox} current
 * @property {() => void} refresh
 * @property {(signal: AbortSignal, listener: () => void) => void} onChange Of its state or policy.
 */

const REFRESH_MS = 2000;
const TABS = ["Overview", "Terminal", "Network", "Policy", "Jobs", "Versions"];

/** @param {string} reference An id or a name. @param {AbortSignal} pageSignal */
export function sandboxPage(reference, pageSignal) {
  const life = within(pageSignal);
  const { signal } = life;
  const [title, actions] = [h("div", {}, h("h1", {}, reference)), h("div", { class: "tools" })];
  const links = TABS.map((tab) => h("a", { href: path`#/sandboxes/${reference}/${tab.toLowerCase()}` }, tab));
  const panel = h("div", { class: "stack slot" }, loading());
  const errors = errorSlot();
  const back = h("a", { href: "#/sandboxes", class: "crumb" }, "Sandboxes");
  const element = h(
    "div",
    { class: "stack" },
    h("div", {}, back, h("header", { class: "page-head" }, title, actions)),
    scopeNotice(),
    errors.element,
    h("nav", { class: "tabs", "aria-label": "Sandbox" }, links),
    panel,
  );
  const changes = new EventTarget();
  /** @type {Watched | undefined} */
  let watched;
  /** It outlasts its tab, so that one can run a command and then look at what it did. @type {HTMLElement | undefined} */
  let terminal;
  let [tab, tabLife] = ["overview", within(signal)];

  /** @param {string | undefined} wanted */
  function showTab(wanted) {
    const index = Math.max(TABS.findIndex((each) => each.toLowerCase() === wanted), 0);
    tab = TABS[index].toLowerCase();
    links.forEach((link, at) => assign(link, { "aria-current": at === index && "page" }));
    if (!watched || signal.aborted) return;
    tabLife.abort();
    tabLife = within(signal);
    fill(panel, tab !== "terminal" && content(tab, watched, tabLife.signal));
    if (tab === "terminal") terminal ??= element.appendChild(terminalPanel(watched, signal, links[index]));
    if (terminal) terminal.hidden = tab !== "terminal";
  }

  /** @param {AbortSignal} loadSignal */
  async function load(loadSignal) {
    /** @type {Sandbox} */
    const sandbox = await get(path`sandboxes/${watched?.current.sandboxID ?? reference}`, loadSignal);
    document.title = `${visible(nameOf(sandbox))} · Postern`;
    update(title, [sandbox.phase, sandbox.pausedAt], () => heading(sandbox));
    update(actions, [sandbox.phase, sandbox.pausedAt, sandbox.onTimeout], () => [
      freezeOrWake(sandbox, refresh),
      snapshotButton(sandbox, changed),
      forkButton(sandbox),
      killButton(sandbox),
    ]);
    if (watched) {
      const { phase, policy } = watched.current;
      watched.current = sandbox;
      if (phase !== sandbox.phase || policy !== sandbox.policy) changed();
      return;
    }
    /** @type {Watched["onChange"]} */
    const onChange = (until, listener) => changes.addEventListener("change", listener, { signal: until });
    watched = { current: sandbox, refresh, onChange };
    showTab(tab);
  }

  function changed() {
    changes.dispatchEvent(new Event("change"));
  }

  /** @param {unknown} error */
  function onError(error) {
    if (!(error instanceof ApiError && error.status === 404)) return errors.show(error);
    life.abort();
    const name = watched ? nameOf(watched.current) : reference;
    const why = watched ? "It was killed, or its command ended." : "It may have been killed, or belong to another owner.";
    const advice = h("a", { href: "#/sandboxes" }, "Go to the sandboxes");
    fill(element, h("div", { class: "card" }, empty("box", `There is no sandbox ${name}`, h("p", {}, why), advice)));
  }

  const refresh = poll(signal, REFRESH_MS, load, onError);
  return { element, showTab };
}

/** @param {Sandbox} sandbox */
function heading(sandbox) {
  const template = !isGuard(sandbox) && ` · ${sandbox.templateID}`;
  return [
    h("div", { class: "title" }, h("h1", {}, nameOf(sandbox)), stateBadge(sandbox)),
    h("p", { class: "muted" }, code(sandbox.sandboxID), ` · ${machineOf(sandbox)}`, template),
  ];
}

function scopeNotice() {
  const missing = [
    lacks("create") && "create (freeze, wake, snapshot, fork, roll back, kill)",
    lacks("exec") && "exec (terminal, links)",
    lacks("policy") && "policy (changing rules)",
  ].filter(Boolean);
  return missing.length > 0 && notice("locked", `Some actions are unavailable, because your key lacks: ${missing.join("; ")}.`);
}

/** @param {string} tab @param {Watched} watched @param {AbortSignal} signal */
function content(tab, watched, signal) {
  const sandbox = watched.current;
  if (tab === "network") return decisions(signal, { sandbox });
  if (tab === "policy") return [policyEditor({ sandbox }, signal), grantsCard(sandbox.sandboxID, signal), ...limitsCards(sandbox.sandboxID, signal)];
  if (tab === "jobs") return jobsCard(watched);
  if (tab === "versions") return versionsCard(watched, signal);
  const left = h("div", { class: "stack" }, decisions(signal, { sandbox, brief: true }));
  const right = h("div", { class: "stack" }, portsCard(watched, signal), detailsCard(watched, signal));
  return [!isGuard(sandbox) && metricsCard(watched, signal), h("div", { class: "columns" }, left, right)];
}
