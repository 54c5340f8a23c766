// Adds the rule that a denial suggests, after showing what it would do and to whom.

import { get, path } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { reasonOf } from "../lib/format.js";
import { nameOf } from "../lib/types.js";
import { ask } from "../ui/dialog.js";
import { toast } from "../ui/toast.js";
import { code, field, notice } from "../ui/widgets.js";
import { consequences } from "./findings.js";
import { loadSubject, reachOf, review } from "./subject.js";
import { toYaml } from "./yaml.js";

const TYPING_PAUSE_MS = 250;

/** @param {import("../lib/types.js").Decision} decision @param {() => void} done */
export async function offerRule({ sandbox: id, target, layer, suggestion }, done) {
  /** @type {import("../lib/types.js").Sandbox} */
  const sandbox = await get(path`sandboxes/${id}`);
  const subject = await loadSubject({ sandbox });
  const reach = await reachOf(subject);
  const outcome = h("div", { class: "stack" });
  let timer = 0;
  const oninput = () => {
    dialog.setReady(false);
    clearTimeout(timer);
    timer = setTimeout(preview, TYPING_PAUSE_MS);
  };
  const rule = h("input", { class: "mono", value: suggestion, required: true, spellcheck: "false", oninput });
  const proposed = () => toYaml(subject.document ?? {}, rule.value.trim());

  async function preview() {
    const policy = proposed();
    // To the review, a bare `host:port` is TLS or HTTP.
    const tried = layer === "tcp" ? `tcp://${target.replace(/^tcp:\/\//, "")}` : target;
    const found = await review(subject, policy, { compare: true, target: tried }).catch(reasonOf);
    if (policy !== proposed()) return;
    if (typeof found === "string") return void fill(outcome, notice("bad", found));
    const { error, trial } = found;
    dialog.setReady(!error);
    fill(
      outcome,
      error && notice("bad", error.message, error.help && h("p", {}, error.help)),
      trial?.allowed === false && notice("warn", `It would still be denied. ${trial.reasons.at(-1) ?? ""}`),
      consequences(found),
    );
  }

  const hint = layer === "dns" ? "A bare name opens ports 80 and 443. For another, add :PORT." : "An entry of the policy's allow list. You can edit it.";
  const dialog = ask({
    title: "Allow this traffic?",
    content: [h("p", {}, `${nameOf(sandbox)} asked for `, code(target), "."), field("Rule", rule, hint), reach.element, outcome],
    verb: "Add rule",
    wide: true,
    async submit() {
      toast(await reach.apply(proposed()));
      done();
    },
  });
  dialog.setReady(false);
  await preview();
}
