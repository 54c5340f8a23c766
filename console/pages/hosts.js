// Where sandboxes connect: each host by its requests or its bytes.

import { get, path, withQuery } from "../lib/api.js";
import { assign, fill, h } from "../lib/dom.js";
import { bytes, counted, reasonOf } from "../lib/format.js";
import { within } from "../lib/live.js";
import { periods } from "../policy/decisions.js";
import { badge, button, empty, keepInHistory, loading, notice, pageHead, select, table } from "../ui/widgets.js";

/** @typedef {import("../lib/types.js").Tally} Tally */

const MAX_HOSTS = 5000;
const MAX_ROWS = 200;
/** @type {Record<string, (host: Tally) => number>} */
const MEASURES = { requests: (host) => host.count, sent: (host) => host.bytesUp, received: (host) => host.bytesDown };
/** @type {Record<string, (host: Tally) => boolean>} */
const KINDS = { all: () => true, new: (host) => host.new, denied: (host) => host.denied > 0 };

/** @param {AbortSignal} signal */
export function hostsPage(signal) {
  /** @type {import("../lib/types.js").Tallies | undefined} */
  let found;
  let counting = within(signal);
  const period = periods("86400000", load);
  const measure = select([["requests", "By requests"], ["sent", "By bytes sent"], ["received", "By bytes received"]], { "aria-label": "Measure", onchange: draw });
  const kind = select([["all", "All hosts"], ["new", "New hosts"], ["denied", "Hosts with denials"]], { "aria-label": "Hosts", onchange: draw });
  const body = h("div");

  async function load() {
    counting.abort();
    const round = (counting = within(signal)).signal;
    found = undefined;
    fill(body, loading());
    try {
      found = await get(withQuery("log/hosts", { withinMs: period.value, limit: MAX_HOSTS }), round);
      draw();
    } catch (error) {
      if (!round.aborted) fill(body, h("div", { class: "padded" }, notice("bad", reasonOf(error))));
    }
  }

  function draw() {
    if (!found) return;
    const size = MEASURES[measure.value];
    const hosts = found.groups.filter(KINDS[kind.value]).toSorted((a, b) => size(b) - size(a) || b.denied - a.denied);
    if (hosts.length === 0) return void fill(body, empty("globe", kind.value === "all" ? "No traffic in this period" : "No such host in this period"));
    const rows = hosts.slice(0, MAX_ROWS).map((host) => row(host, size(host) / (size(hosts[0]) || 1), period.value));
    const columns = /** @type {[string, string?][]} */ ([["Host"], ["Requests", "snug"], ["Sent", "snug"], ["Received", "snug"]]);
    const remarks = [
      hosts.length > MAX_ROWS && `The first ${MAX_ROWS} of ${counted(hosts.length, "host")} are shown.`,
      (!found.exact || found.total > MAX_HOSTS) && "There were too many hosts to count, or a node did not answer, so some are missing.",
      "A host is new if the log has no earlier record of it. A connection that the gateway does not read counts as one request. A lookup counts only if it is denied, as a denial.",
    ];
    fill(body, assign(table("Hosts", columns, h("tbody", {}, rows)), { class: "folding listing" }), h("p", { class: "footnote" }, remarks.filter(Boolean).join(" ")));
  }

  keepInHistory([period, measure, kind]);
  load();
  const toolbar = h("div", { class: "toolbar filters" }, period, measure, kind, button("Count again", load, { kind: "small quiet" }));
  return h("div", { class: "stack" }, pageHead("Hosts", "Where your sandboxes connect. Each leads to its records."), h("div", { class: "card" }, toolbar, body));
}

/** @param {Tally} tally @param {number} share @param {string} withinMs Empty for any time. */
function row({ host, count, denied, bytesUp, bytesDown, new: isNew, latest }, share, withinMs) {
  const requests = count || Number(latest.outcome === "open");
  const bar = h("span");
  bar.style.width = `${100 * share}%`;
  const name = h("a", { class: "name", href: path`#/network/${host ?? ""}/${withinMs}` }, host);
  const marks = h("div", { class: "tools" }, name, withinMs !== "" && isNew && badge("new", "accent"), denied > 0 && badge(counted(denied, "denial"), "deny"));
  /** @param {string} text @param {string} unit */
  const figure = (text, unit) => h("td", { class: "nowrap" }, text, h("span", { class: "narrow muted" }, ` ${unit}`));
  return h("tr", {}, h("td", {}, marks, h("div", { class: "meter" }, bar)), figure(requests.toLocaleString(), requests === 1 ? "request" : "requests"), figure(bytes(bytesUp), "sent"), figure(bytes(bytesDown), "received"));
}
