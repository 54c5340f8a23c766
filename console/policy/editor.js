// Edits a policy. The gateway checks it and runs its tests as it is typed.

import { path } from "../lib/api.js";
import { assign, fill, h, newId, update } from "../lib/dom.js";
import { reasonOf } from "../lib/format.js";
import { cannotWiden } from "../lib/key.js";
import { pause, poll, within } from "../lib/live.js";
import { ask } from "../ui/dialog.js";
import { toast } from "../ui/toast.js";
import { badge, button, card, code, errorSlot, loading, notice } from "../ui/widgets.js";
import { codeArea } from "./code-area.js";
import { consequences, problems, tests, verdict } from "./findings.js";
import { compare, isSame, loadSubject, reachOf, review, writes } from "./subject.js";
import { toYaml } from "./yaml.js";

/** @typedef {import("./subject.js").Subject} Subject */
/** @typedef {import("../lib/types.js").Review} Review */

const TYPING_PAUSE_MS = 300;
const REFRESH_MS = 5000;
const STARTER = "default: deny\nallow:\n  - api.example.com\ntests:\n  - allow: https://api.example.com/\n  - deny: example.org:443\n";

/** Edits that are not applied yet survive a visit to another page, with what they are edits of. @type {Map<string, {text: string, base: Subject}>} */
const drafts = new Map();
addEventListener("beforeunload", (event) => drafts.size > 0 && event.preventDefault());

export function forgetDrafts() {
  drafts.clear();
}

/** @param {import("./subject.js").Address} address @param {AbortSignal} signal */
export function policyEditor(address, signal) {
  const element = h("div", { class: "stack" }, loading());
  const load = () =>
    loadSubject(address, signal).then(
      (subject) => fill(element, editor(subject, signal)),
      (error) => fill(element, notice("bad", reasonOf(error)), h("div", {}, button("Try again", load))),
    );
  load();
  return element;
}

/** @param {Subject} subject @param {AbortSignal} signal */
function editor(subject, signal) {
  const { address } = subject;
  const draftKey = address.sandbox ? `sandbox ${address.sandbox.sandboxID}` : `stored ${address.name}`;
  subject = drafts.get(draftKey)?.base ?? subject;
  const saved = () => (subject.document ? toYaml(subject.document) : STARTER);
  const isFixed = !address.sandbox && !subject.isOwn;
  const locked = isFixed ? `${subject.isPreset ? "A preset" : "Another owner's policy"} cannot be changed.` : cannotWiden();
  const area = codeArea("Policy as YAML", edited);
  const [origin, state, problemList, testList, score, trial] = [h("div"), h("span"), h("div"), h("div"), h("span"), h("div", { class: "slot" })];
  const target = h("input", { class: "mono", "aria-label": "Target to try", placeholder: "GET https://example.com/path", spellcheck: "false", oninput: check });
  const errors = errorSlot();
  const outdated = h("div", { class: "slot" });
  let checking = within(signal);

  function edited() {
    if (area.input.value === saved()) drafts.delete(draftKey);
    else drafts.set(draftKey, { text: area.input.value, base: subject });
    fill(state, (drafts.has(draftKey) || !subject.document) && badge("not applied", "observe"));
    update(origin, [subject.name, !subject.document], () => describe(subject));
    check();
  }

  async function check() {
    checking.abort();
    checking = within(signal);
    const round = checking.signal;
    await pause(TYPING_PAUSE_MS, round);
    try {
      const asked = { target: target.value.trim() || undefined, inForce: !drafts.has(draftKey), signal: round };
      show(await review(subject, area.input.value, asked));
      errors.show(null);
    } catch (error) {
      if (!round.aborted) errors.show(error);
    }
  }

  /** @param {Review} found */
  function show(found) {
    const failed = found.tests.filter((test) => test.failure);
    /** @param {"bad" | "warn"} tone @param {number | null} line @param {string} message */
    const mark = (tone, line, message) => (line === null ? [] : [{ tone, line, message }]);
    area.mark([
      ...(found.error ? mark("bad", found.error.line, found.error.message) : []),
      ...failed.flatMap((test) => mark("bad", test.line, `test fails: ${test.failure}`)),
      ...found.warnings.flatMap((warning) => mark("warn", warning.line, warning.message)),
    ]);
    assign(area.input, { "aria-invalid": found.error && "true" });
    update(problemList, [found.error, found.warnings, found.rules], () => problems(found, area.goTo));
    update(testList, [found.tests, !found.error], () => {
      if (found.tests.length > 0) return tests(found.tests, area.goTo);
      const none = ["None yet. List what must pass or fail under ", code("tests:"), ", like ", code("- deny: example.org:443"), "."];
      return h("p", { class: "padded muted" }, found.error ? "They run once the policy is valid." : none);
    });
    const passed = `${found.tests.length - failed.length} of ${found.tests.length} pass`;
    fill(score, found.tests.length > 0 && badge(passed, failed.length > 0 ? "deny" : "allow"));
    update(trial, found.trial, () => found.trial && verdict(found.trial));
  }

  /** @param {Subject} latest */
  function reset(latest) {
    subject = latest;
    area.setText(saved());
    fill(outdated);
    edited();
  }

  /** @param {AbortSignal} loadSignal */
  async function keepCurrent(loadSignal) {
    const latest = await loadSubject(address, loadSignal);
    // A grant, a narrowing or the ceiling may have changed.
    if (isSame(latest, subject)) return target.value.trim() && check();
    if (!drafts.has(draftKey)) return reset(latest);
    fill(outdated, notice("warn", "Someone has changed this policy since you began to edit it. What is shown here is not in force."));
  }

  function discard() {
    const submit = async () => reset(await loadSubject(address, signal));
    if (!drafts.has(draftKey)) return submit();
    ask({ title: "Discard your edits?", content: [h("p", {}, "They have not been applied, and are kept nowhere else.")], verb: "Discard", dangerous: true, submit });
  }

  async function confirm() {
    const text = area.input.value;
    const latest = await loadSubject(address, signal);
    const [found, reach] = await Promise.all([compare(latest, text), reachOf(latest)]);
    if (found.error) {
      show(found);
      area.goTo(found.error.line ?? 1, found.error.column ?? 1);
      return toast("The policy has an error. Mend it first.", "note");
    }
    const isStale = !isSame(latest, subject);
    ask({
      title: "Apply this policy?",
      content: [
        isStale && notice("warn", "Someone changed this policy while you were editing. Applying yours undoes theirs, as the edits below show."),
        reach.element,
        ...consequences(found),
      ],
      verb: isStale ? "Replace their change" : found.tests.some((test) => test.failure) ? "Apply despite failing tests" : "Apply",
      dangerous: isStale,
      wide: true,
      async submit() {
        toast(await reach.apply(text));
        const applied = await loadSubject(address, signal);
        if (area.input.value === text) return reset(applied);
        // It was edited on while this went on in the background.
        subject = applied;
        fill(outdated);
        edited();
      },
    });
  }

  area.input.readOnly = isFixed;
  assign(problemList, { id: newId(), "aria-live": "polite" });
  assign(area.input, { "aria-describedby": problemList.id });
  area.setText(drafts.get(draftKey)?.text ?? saved());
  edited();
  writes.addEventListener("written", poll(signal, REFRESH_MS, keepCurrent, errors.show), { signal });

  const tools = [
    state,
    !isFixed && button("Discard edits", discard, { kind: "small quiet" }),
    button("Review changes…", confirm, { kind: "small primary", unavailable: locked }),
  ];
  const keeps = h("p", { class: "footnote" }, "The gateway keeps rules, not text: applying drops comments and inlines presets.");
  const side = h(
    "div",
    { class: "stack" },
    card("Checks", null, problemList),
    card("Tests", score, testList),
    card("Try a target", null, h("div", { class: "padded stack" }, target, trial)),
  );
  const reason = !isFixed && locked && notice("locked", `You can try edits here, but not apply them. ${locked}`);
  return [origin, reason, outdated, errors.element, h("div", { class: "columns" }, card("Rules", tools, area.element, keeps), side)];
}

/** @param {Subject} subject */
function describe({ address, name, isPreset, isOwn, document }) {
  if (name === null) return notice("note", "This sandbox has a policy of its own. A change reaches no other.");
  if (address.sandbox) {
    const link = h("a", { href: path`#/policies/${name}` }, name);
    const effect = !isOwn ? "A change gives it a policy of its own." : "When you apply a change, you choose between this sandbox and all that follow it.";
    return notice("note", `This sandbox follows the ${isPreset ? "preset" : "policy"} `, link, `. ${effect}`);
  }
  if (isPreset) return notice("locked", "A preset cannot be changed. To build on it, write ", code(`include: [${name}]`), " in a policy of yours.");
  if (!isOwn) return notice("locked", "This policy belongs to another owner.");
  return notice("note", document ? "A change reaches every sandbox that follows this policy." : "No policy has this name yet. Applying stores it.");
}
