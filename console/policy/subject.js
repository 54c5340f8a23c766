// The policy that is being changed, and whom the change reaches.

import { ApiError, findSandboxes, get, path, post, request, withQuery } from "../lib/api.js";
import { h, newId } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { isAdmin, key } from "../lib/key.js";
import { nameOf } from "../lib/types.js";
import { choice, notice } from "../ui/widgets.js";

/** Says "written" when this page has changed a policy, so that all that shows it is read again. */
export const writes = new EventTarget();

/** @typedef {import("../lib/types.js").Sandbox} Sandbox */
/** @typedef {{sandbox: Sandbox, name?: undefined} | {name: string, sandbox?: undefined}} Address */

/**
 * @typedef {object} Subject
 * @property {Address} address
 * @property {string | null} name Of the stored policy or preset; null for a sandbox's own.
 * @property {boolean} isPreset
 * @property {boolean} isOwn Whether it is a stored policy that this key's owner may replace.
 * @property {import("../lib/types.js").PolicyDocument | null} document Null if it is yet to be stored.
 * @property {string | undefined} revision Of the sandbox's policy.
 * @property {string} storedRevision
 */

const MAX_NAMED = 5;

/** @param {Address} address @param {AbortSignal} [signal] @returns {Promise<Subject>} */
export async function loadSubject(address, signal) {
  /** @type {{name: string | null, policy: Subject["document"], revision?: string}} */
  const { name, policy, revision } = address.sandbox ? await get(path`sandboxes/${address.sandbox.sandboxID}/policy`, signal) : { name: address.name, policy: null };
  /** @type {import("../lib/types.js").PolicyListing[]} */
  const listed = key.sandboxes || name === null ? [] : await get("policies", signal);
  const namesakes = listed.filter((each) => each.name === name);
  const isPreset = namesakes.some((each) => each.preset);
  const isOwners = !key.sandboxes && namesakes.every((each) => (each.owner ?? key.owner) === key.owner);
  const isOwn = name !== null && !isPreset && (isOwners || isAdmin());
  const subject = { address, name, document: policy, isPreset, isOwn, revision, storedRevision: "0" };
  if (name === null || (address.sandbox && !isOwn)) return subject;
  // From one reply, so that the revision is that of the text.
  /** @param {unknown} error */
  const absent = (error) => (error instanceof ApiError && error.status === 404 ? null : Promise.reject(error));
  const stored = await request("GET", path`policies/${name}`, { signal }).catch(absent);
  return stored ? { ...subject, document: await stored.json(), storedRevision: stored.headers.get("ETag")?.replace(/\D/g, "") ?? "0" } : subject;
}

/** @param {Subject} one @param {Subject} other */
export function isSame(one, other) {
  return one.revision === other.revision && one.storedRevision === other.storedRevision;
}

/**
 * Has the gateway check `policy`, and on request compare it with the subject or try a target.
 * @param {Subject} subject
 * @param {string} policy
 * @param {{withBase?: boolean, target?: string, inForce?: boolean, signal?: AbortSignal}} options
 * @returns {Promise<import("../lib/types.js").Review>}
 */
export function review({ address, document }, policy, { withBase, target, inForce, signal } = {}) {
  const base = withBase ? JSON.stringify(document ?? { default: "deny" }) : undefined;
  return post("policy-reviews", { policy, base, target, inForce, sandbox: address.sandbox?.sandboxID }, signal);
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
  const { sandboxes, matching } = await findSandboxes({ policy: name, limit: MAX_NAMED });
  const unseen = isAdmin() ? "" : " Sandboxes that your key cannot see may follow it too.";
  if (matching === 0) return `No sandbox follows it yet.${unseen}`;
  const names = sandboxes.map(nameOf).join(", ") + (matching > MAX_NAMED ? " and more" : "");
  return `That reaches ${counted(matching, "sandbox", "sandboxes")} at once: ${names}.${unseen}`;
}

/**
 * Resolves, once the policy is enforced, to a sentence that says what was changed.
 * @param {Subject} subject
 * @param {string} yaml
 * @param {boolean} isShared
 */
async function save(subject, yaml, isShared) {
  const { address, name } = subject;
  const sandbox = isShared ? undefined : address.sandbox;
  const route = sandbox ? path`sandboxes/${sandbox.sandboxID}/policy` : path`policies/${name ?? ""}`;
  try {
    await request("PUT", withQuery(route, { basedOn: sandbox ? subject.revision : subject.storedRevision }), { yaml });
  } catch (error) {
    if (!(error instanceof ApiError && [0, 409].includes(error.status))) throw error;
    // The reply to this attempt, or to an earlier one, may have been lost.
    const latest = await loadSubject(address).catch(() => Promise.reject(error));
    if (isSame(latest, subject)) throw error;
    if (latest.name !== (sandbox ? null : name) || !(await hasNoEdits(latest, yaml))) {
      throw new Error("Someone changed this policy in the meantime, so yours was not applied. Cancel, and review it again.", { cause: error });
    }
  }
  writes.dispatchEvent(new Event("written"));
  return sandbox ? `The new policy of ${nameOf(sandbox)} is in force.` : `The stored policy ${name} is in force.`;
}

/** @param {Subject} subject @param {string} text */
async function hasNoEdits(subject, text) {
  const { diff, testEdits } = await compare(subject, text);
  return diff !== null && [diff.added, diff.removed, testEdits.added, testEdits.removed].every((edits) => edits.length === 0);
}

/** A review beside the subject, with the tests that come and go. @param {Subject} subject @param {string} text */
export async function compare(subject, text) {
  const [found, base] = await Promise.all([review(subject, text, { withBase: true }), review(subject, JSON.stringify(subject.document ?? {}))]);
  const [own, former] = [found, base].map(({ tests }) => tests.map((test) => `test: ${test.expected} ${test.target}`));
  return { ...found, testEdits: { added: own.filter((test) => !former.includes(test)), removed: former.filter((test) => !own.includes(test)) } };
}
