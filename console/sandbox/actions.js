// What can be done to a sandbox as a whole.

import { get, path, post, request } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { counted, duration } from "../lib/format.js";
import { cannotWiden, key, lacks, limitedToSandboxes } from "../lib/key.js";
import { isGuard, nameOf } from "../lib/types.js";
import { ask } from "../ui/dialog.js";
import { toast } from "../ui/toast.js";
import { button, choice, field, notice, select } from "../ui/widgets.js";
import { liftDeadline } from "./deadlines.js";

/** @typedef {import("../lib/types.js").Sandbox} Sandbox */

const MAX_FORKS = 100;

/** Why its state cannot be saved or restored, or null. @param {Sandbox} sandbox */
export function cannotSave(sandbox) {
  return isGuard(sandbox) ? "A guarded command has no VM." : lacks("create");
}

/** @param {Sandbox} sandbox @param {() => void} done */
export function freezeOrWake(sandbox, done, kind = "") {
  const isRunning = sandbox.phase === "running";
  const verb = isRunning ? "Freeze" : "Wake";
  const act = async () => {
    await post(path`sandboxes/${sandbox.sandboxID}/${verb.toLowerCase()}`);
    toast(`${nameOf(sandbox)} is ${isRunning ? "frozen" : "running"}.`);
    done();
  };
  const warn = () => {
    const lift = h("input", { type: "checkbox" });
    const submit = async () => {
      if (lift.checked) await liftDeadline(sandbox);
      await act();
    };
    const content = [notice("warn", "Waking starts its deadline anew, at which it is deleted."), choice(lift, "Lift the deadline")];
    ask({ title: `Wake ${nameOf(sandbox)}?`, content, verb, submit });
  };
  const label = `${verb} ${nameOf(sandbox)}`;
  return button(verb, sandbox.pausedAt && sandbox.onTimeout === "kill" ? warn : act, { icon: isRunning ? "pause" : "play", kind, label, unavailable: cannotSave(sandbox) });
}

/** @param {Sandbox} sandbox @param {() => void} done */
export function snapshotButton(sandbox, done) {
  const open = () => {
    const [name, diskOnly] = [h("input", { spellcheck: "false" }), h("input", { type: "checkbox" })];
    ask({
      title: `Snapshot ${nameOf(sandbox)}`,
      content: [
        field("Template name", name, "Optional. With a name it becomes a template, which outlives the sandbox."),
        choice(diskOnly, "Disk only", "Smaller, but what starts from it boots afresh."),
      ],
      verb: "Take snapshot",
      async submit() {
        const asked = { diskOnly: diskOnly.checked, name: name.value.trim() || undefined };
        await post(path`sandboxes/${sandbox.sandboxID}/versions`, asked);
        toast("Snapshot taken.");
        done();
      },
    });
  };
  return button("Snapshot", open, { icon: "camera", unavailable: cannotSave(sandbox) });
}

/** @param {Sandbox} sandbox @param {string} [version] By default, the sandbox as it is now. */
export function forkButton(sandbox, version) {
  const open = async () => {
    /** @type {Sandbox} */
    const { onTimeout, public: isPublic, pausedRetentionSeconds: retention } = await get(path`sandboxes/${sandbox.sandboxID}`);
    const [keepsDeadline, staysPublic] = [h("input", { type: "checkbox" }), h("input", { type: "checkbox" })];
    const name = h("input", { spellcheck: "false" });
    const oninput = () => (name.disabled = count.valueAsNumber > 1);
    const count = h("input", { type: "number", min: 1, max: MAX_FORKS, value: 1, required: true, oninput });
    const source = version ? `the version ${version}` : "the sandbox as it is now";
    ask({
      title: `Fork ${nameOf(sandbox)}`,
      content: [
        h("p", {}, `Each fork starts from ${source}, with today's policy and tokens of its own.`),
        field("Name", name, "Optional, and only for a single fork."),
        field("Copies", count),
        onTimeout && choice(keepsDeadline, "Keep the deadline", `Each is then ${onTimeout === "kill" ? "deleted" : "frozen"} at it, like its source.`),
        isPublic && choice(staysPublic, "Keep the ports public", "Otherwise they need a link."),
        retention !== null && h("p", { class: "hint" }, `Like its source, a fork is deleted once it has been paused for ${duration(retention)}.`),
      ],
      verb: "Fork",
      async submit(goTo) {
        const own = {
          name: (!name.disabled && name.value.trim()) || undefined,
          timeout: keepsDeadline.checked ? undefined : "never",
          network: isPublic && !staysPublic.checked ? { allowPublicTraffic: false } : undefined,
        };
        /** @type {Sandbox[]} */
        const forks = await post(path`sandboxes/${sandbox.sandboxID}/forks`, { count: count.valueAsNumber, version, sandbox: own });
        toast(`Started ${counted(forks.length, "fork")} of ${nameOf(sandbox)}.`);
        goTo(forks.length === 1 ? path`#/sandboxes/${forks[0].sandboxID}` : "#/sandboxes");
      },
    });
  };
  const ofVersion = version ? { kind: "small", label: `Fork from ${version}` } : {};
  return button("Fork", open, { icon: "fork", unavailable: cannotSave(sandbox) ?? limitedToSandboxes(), ...ofVersion });
}

/** @param {Sandbox} sandbox */
export function killButton(sandbox) {
  const loss = isGuard(sandbox)
    ? "Its command loses the network for good."
    : "Its memory, disk and versions are deleted for good. Named snapshots, forks and backups stay.";
  const open = () => {
    ask({
      title: `Kill ${nameOf(sandbox)}?`,
      content: [h("p", {}, "It belongs to ", h("strong", {}, sandbox.owner), `. ${loss}`)],
      verb: "Kill",
      dangerous: true,
      async submit(goTo) {
        await request("DELETE", path`sandboxes/${sandbox.sandboxID}`);
        toast(`Killed ${nameOf(sandbox)}.`);
        goTo("#/sandboxes");
      },
    });
  };
  return button("Kill", open, { icon: "trash", kind: "danger", unavailable: lacks("create") });
}

export async function createSandbox() {
  /** @type {{name: string}[][]} */
  const [templates, policies] = await Promise.all([get("templates"), get("policies")]);
  /** @param {string} text @returns {[string, string]} */
  const option = (text) => [text, text];
  const name = h("input", { spellcheck: "false" });
  const template = select([...new Set(["base", ...templates.map((each) => each.name)])].map(option));
  const usual = key.policy ? `${key.policy} (your key is bound to it)` : "The gateway's default";
  const policy = select([["", usual], ...(cannotWiden() ? [] : policies).map((each) => option(each.name))]);
  ask({
    title: "New sandbox",
    content: [
      field("Name", name, "Optional."),
      field("Template", template, "A built-in template takes a few minutes to build the first time."),
      field("Policy", policy, key.policy ? undefined : (lacks("policy") ?? undefined)),
      h("p", { class: "hint" }, "Its ports are private. It freezes when idle, and has no deadline."),
    ],
    verb: "Create",
    async submit(goTo) {
      /** @type {Sandbox} */
      const made = await post("sandboxes", {
        name: name.value.trim() || undefined,
        templateID: template.value,
        policy: policy.value || undefined,
        timeout: "never",
        network: { allowPublicTraffic: false },
      });
      toast(`Created ${nameOf(made)}.`);
      goTo(path`#/sandboxes/${made.sandboxID}`);
    },
  });
}
