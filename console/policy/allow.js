// Grants what a denial suggests. The sandbox goes on following its policy.

import { get, path, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { nameOf } from "../lib/types.js";
import { ask } from "../ui/dialog.js";
import { toast } from "../ui/toast.js";
import { code, field, select, TERMS } from "../ui/widgets.js";

/** @param {import("../lib/types.js").Decision} decision @param {() => void} onAllowed */
export async function offerGrant({ sandbox: id, target, layer, suggestion }, onAllowed) {
  /** @type {import("../lib/types.js").Sandbox} */
  const sandbox = await get(path`sandboxes/${id}`);
  const judge = async () => {
    // To the review, a bare `host:port` is TLS or HTTP.
    const tried = layer === "tcp" ? `tcp://${target.replace(/^tcp:\/\//, "")}` : target;
    /** @type {import("../lib/types.js").Review} */
    const { trial } = await post("policy-reviews", { policy: "", sandbox: id, target: tried, inForce: true });
    if (trial?.allowed) onAllowed();
    return trial;
  };
  if ((await judge())?.allowed) return toast(`${nameOf(sandbox)} may reach that by now.`, "note");

  const entry = h("input", { class: "mono", value: suggestion, required: true, spellcheck: "false" });
  const term = select(TERMS);
  const hint = layer === "dns" ? "A bare name opens ports 80 and 443. For another, add :PORT." : "Written as under allow. You can edit it.";
  const policy = sandbox.policy === null ? path`#/sandboxes/${id}/policy` : path`#/policies/${sandbox.policy}`;
  ask({
    title: "Allow this traffic?",
    content: [
      h("p", {}, `${nameOf(sandbox)} asked for `, code(target), "."),
      field("Grant", entry, hint),
      field("For how long", term),
      h("p", { class: "hint" }, `Only ${nameOf(sandbox)} gets it, on top of `, h("a", { href: policy }, "its policy"), ", which stays as it is."),
    ],
    verb: "Grant",
    wide: true,
    async submit() {
      await post(path`sandboxes/${id}/grants`, { entry: entry.value.trim(), seconds: Number(term.value) || null });
      const trial = await judge();
      if (trial?.allowed) toast(`${nameOf(sandbox)} may reach it now.`);
      else toast(`The grant is in force, but does not admit ${target}. ${trial?.reasons[0] ?? ""}`, "bad");
    },
  });
}
