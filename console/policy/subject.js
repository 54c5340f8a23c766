// The policy that is being changed, and whom the change reaches.

import { ApiError, get, listSandboxes, path, post, request } from "../lib/api.js";
import { h, newId } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { isAdmin, key } from "../lib/key.js";
import { nameOf } from "../lib/types.js";
import { choice, notice } from "../ui/widgets.js";

/** @typedef {import("../lib/types.js").Sandbox} Sandbox */
/** @typedef {{sandbox: Sandbox, name?: undefined} | {name: string, sandbox?: undefined}} Address */

/**
 * @typedef {object} Subject
 * @property {Address} address
 * @property {string | null} name Of the stored policy or preset; null for a sandbox's own.
 * @property {boolean} isPreset
 * @property {boolean} isOwn Whether it is a stored policy that this key's owner may replace.
 * @property {import("../lib/types.js").PolicyDocument | null} document Null if it is yet to be stored.
 */

const MAX_NAMED = 5;

/** @param {Address} address @param {AbortSignal} [signal] @returns {Promise<Subject>} */
export async function loadSubject(address, signal) {
  /** @param {unknown} error */
  const absent = (error) => (error instanceof ApiError && error.status === 404 ? null : Promise.reject(error));
  const inForce = address.sandbox
    ? get(path`sandboxes/${address.sandbox.sandboxID}/policy`, signal)
    : get(path`policies/${address.name}`, signal).catch(absent).then((policy) => ({ name: address.name, policy }));
  /** @type {[{name: string | null, policy: Subject["document"]}, import("../lib/types.js").PolicyListing[]]} */
  const [{ name, policy }, listed] = await Promise.all([inForce, key.sandboxes ? [] : get("policies", signal)]);
  const namesakes = listed.filter((each) => each.name === name);
  const isPreset = namesakes.some((each) => each.preset);
  const isOwners = !key.sandboxes && namesakes.every((each) => (each.owner ?? key.owner) === key.owner);
  return { address, name, document: policy, isPreset, isOwn: name !== null && !isPreset && (isOwners || isAdmin()) };
}

/**
 * Has the gateway check `policy`, and on request compare it with the subject or try a target.
 * @param {Subject} subject
 * @param {string} policy
 * @param {{compare?: boolean, target?: string, signal?: AbortSignal}} options
 * @returns {Promise<import("../lib/types.js").Review>}
 */
export function review({ address, document }, policy, { compare, target, signal } = {}) {
  const base = compare ? JSON.stringify(document ?? { default: "deny" }) : undefined;
  return post("policy-reviews", { policy, base, target, sandbox: address.sandbox?.sandboxID }, signal);
}

/**
 * Says whom a change would reach, and lets the user choose where there is a choice.
 * @param {Subject} subject
 */
export async function reachOf(subject) {
  const { address, name, isPreset, isOwn } = subject;
  const { sandbox } = address;
  const followers = name !== null && isOwn ? await followersOf(name) : null;
  if (!sandbox) {
    const element = notice("note", "This changes the stored policy ", h("strong", {}, name), `. ${followers}`);
    return { element, apply: (/** @type {string} */ text) => save(subject, text, true) };
  }
  const only = `Only ${nameOf(sandbox)}`;
  if (followers === null) {
    const how = name === null ? "It has a policy of its own." : `It gets a policy of its own in place of the ${isPreset ? "preset" : "policy"} ${name}.`;
    const element = notice("note", h("strong", {}, `${only} changes.`), ` ${how}`);
    return { element, apply: (/** @type {string} */ text) => save(subject, text, false) };
  }
  const group = newId();
  const [own, shared] = [true, false].map((checked) => h("input", { type: "radio", name: group, checked }));
  const element = h(
    "fieldset",
    {},
    h("legend", {}, "Apply to"),
    choice(own, only, `It gets a policy of its own, and no longer follows ${name}.`),
    choice(shared, `The stored policy ${name}`, followers),
  );
  return { element, apply: (/** @type {string} */ text) => save(subject, text, shared.checked) };
}

/** @param {string} name */
async function followersOf(name) {
  const followers = (await listSandboxes()).sandboxes.filter((sandbox) => sandbox.policy === name);
  const unseen = isAdmin() ? "" : " Sandboxes that your key cannot see may follow it too.";
  if (followers.length === 0) return `No sandbox follows it yet.${unseen}`;
  const names = followers.slice(0, MAX_NAMED).map(nameOf).join(", ") + (followers.length > MAX_NAMED ? " and more" : "");
  return `That reaches ${counted(followers.length, "sandbox", "sandboxes")} at once: ${names}.${unseen}`;
}

/**
 * Resolves, once the policy is enforced, to a sentence that says what was changed.
 * @param {Subject} subject
 * @param {string} yaml
 * @param {boolean} isShared
 */
async function save({ address, name, document }, yaml, isShared) {
  const latest = await loadSubject(address);
  if (JSON.stringify([latest.name, latest.document]) !== JSON.stringify([name, document])) {
    throw new Error("Someone changed this policy in the meantime, so nothing was applied. Cancel, and review it again.");
  }
  if (isShared || !address.sandbox) {
    await request("PUT", path`policies/${name ?? ""}`, { yaml });
    return `The stored policy ${name} is in force.`;
  }
  await request("PUT", path`sandboxes/${address.sandbox.sandboxID}/policy`, { yaml });
  return `The new policy of ${nameOf(address.sandbox)} is in force.`;
}
