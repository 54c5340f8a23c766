// A sandbox's settings, in words.

import { path } from "../lib/api.js";
import { h, update } from "../lib/dom.js";
import { bytes, duration, MIB, relative } from "../lib/format.js";
import { key } from "../lib/key.js";
import { poll } from "../lib/live.js";
import { isGuard } from "../lib/types.js";
import { card, facts } from "../ui/widgets.js";
import { endFact, endsOf } from "./deadlines.js";

/** @typedef {import("../lib/types.js").Sandbox} Sandbox */

const REDRAW_MS = 2000;

/** @param {Sandbox} sandbox */
export function machineOf(sandbox) {
  if (isGuard(sandbox)) return "Guarded command";
  const { cpuCount, memoryMB, burstCpuCount, burstMemoryMB } = sandbox;
  const base = `${cpuCount} vCPU, ${bytes((memoryMB ?? 0) * MIB)}`;
  return burstMemoryMB ? `${base}, bursts to ${burstCpuCount} vCPU, ${bytes(burstMemoryMB * MIB)}` : base;
}

/** @param {Sandbox} sandbox */
export function policyLink({ policy, sandboxID }) {
  if (policy === null) return h("a", { href: path`#/sandboxes/${sandboxID}/policy` }, "Its own");
  return h("a", { href: path`#/policies/${policy}` }, policy);
}

/** @param {Sandbox} sandbox */
export function labels({ metadata = {} }, most = Infinity) {
  const all = Object.entries(metadata);
  const shown = all.slice(0, most).map(([name, value]) => h("span", { class: "label" }, `${name}=${value}`));
  return all.length > most ? [...shown, h("span", {}, `and ${all.length - most} more`)] : shown;
}

/** @param {Sandbox} sandbox @returns {[string, string | false][]} */
function whereabouts(sandbox) {
  if (!sandbox.cluster) return [];
  const { node, version, safeVersion, recovery } = sandbox.cluster;
  const isWhole = safeVersion === version && sandbox.phase !== "running";
  const safe = safeVersion === null ? "Nothing yet" : isWhole ? "All of it" : `Up to version ${safeVersion}`;
  return [
    ["Node", node ?? "Between two"],
    ["Safe off its node", !isGuard(sandbox) && safe],
    ["Recovered", recovery !== null && `${relative(recovery.at)} from the older version ${recovery.version}, since ${recovery.lostNode} was lost`],
  ];
}

/** @param {Sandbox["volumeMounts"][number]} mount */
function mountLine({ name, path: place, readOnly }) {
  return h("div", {}, h("a", { href: "#/volumes" }, name), " at ", h("code", { class: "target" }, place), readOnly && ", read-only");
}

/** @param {import("../pages/sandbox.js").Watched} watched @param {AbortSignal} signal */
export function detailsCard(watched, signal) {
  const body = h("div", { class: "padded" });
  const draw = async () => {
    const sandbox = watched.current;
    const { startedAt, idleTimeout, savedBytes, volumeMounts, networks } = sandbox;
    const [created, isVm, all] = [relative(startedAt), !isGuard(sandbox), labels(sandbox)];
    const ends = endsOf(sandbox);
    update(body, [sandbox, created, ends], () =>
      facts([
        ["Policy", policyLink(sandbox)],
        ["Owner", sandbox.owner !== key.owner && sandbox.owner],
        ["Created", created],
        ["Idle freeze", isVm && (idleTimeout === null ? "Never" : `After ${duration(idleTimeout)}`)],
        ...ends.map((end) => endFact(end, watched.refresh)),
        ["Worker", isVm && sandbox.worker],
        ...whereabouts(sandbox),
        ["Disk", isVm && `${bytes((sandbox.diskSizeMB ?? 0) * MIB)}, ${bytes(savedBytes)} in versions`],
        ["Volumes", volumeMounts.length > 0 && h("div", {}, volumeMounts.map(mountLine))],
        ["Private networks", networks.length > 0 && h("a", { href: "#/peers" }, networks.join(", "))],
        ["Labels", all.length > 0 && h("div", { class: "labels" }, all)],
      ]),
    );
  };
  watched.onChange(signal, poll(signal, REDRAW_MS, draw, () => {}));
  return card("Details", null, body);
}
