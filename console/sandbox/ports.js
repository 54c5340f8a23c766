// The ports that a sandbox listens on, and links to them.

import { get, path, post } from "../lib/api.js";
import { fill, h, update } from "../lib/dom.js";
import { clock } from "../lib/format.js";
import { lacks } from "../lib/key.js";
import { poll } from "../lib/live.js";
import { isGuard } from "../lib/types.js";
import { ask } from "../ui/dialog.js";
import { toast } from "../ui/toast.js";
import { badge, button, card, code, errorSlot, field, loading, select } from "../ui/widgets.js";

/** @typedef {import("../lib/types.js").Port} Port */
/** @typedef {import("../lib/types.js").Sandbox} Sandbox */

const REFRESH_MS = 4000;
const MAX_SHOWN = 50;

/** @param {import("../pages/sandbox.js").Watched} watched @param {AbortSignal} signal */
export function portsCard(watched, signal) {
  const body = h("div", {}, loading());
  const errors = errorSlot();

  /** @param {AbortSignal} loadSignal */
  async function load(loadSignal) {
    const sandbox = watched.current;
    /** @type {Port[]} */
    const listening = sandbox.phase === "running" ? await get(path`sandboxes/${sandbox.sandboxID}/ports`, loadSignal) : [];
    // A server on both address families is one port to a visitor.
    const ports = [...new Map(listening.map((each) => [each.port, each])).values()].sort((a, b) => a.port - b.port);
    update(body, [ports, sandbox.phase], () => {
      if (ports.length === 0) return h("p", { class: "padded muted" }, whyNone(sandbox));
      return [
        h("ul", { class: "rows" }, ports.slice(0, MAX_SHOWN).map((port) => row(sandbox, port))),
        ports.length > MAX_SHOWN && h("p", { class: "footnote" }, `And ${ports.length - MAX_SHOWN} more.`),
      ];
    });
  }

  watched.onChange(signal, poll(signal, REFRESH_MS, load, errors.show));
  const access = watched.current.public ? badge("public", "observe") : badge("private", "plain");
  const link = button("New link", () => share(watched.current), { icon: "link", kind: "small", unavailable: lacks("exec") });
  return card("Ports", [access, link], errors.element, body);
}

/** @param {Sandbox} sandbox */
function whyNone(sandbox) {
  if (sandbox.phase !== "running") return `Not known while it is ${sandbox.phase}. Opening a link wakes it.`;
  return isGuard(sandbox) ? "A guarded command's ports are not listed. Make a link for the one that you want." : "Nothing is listening.";
}

/** @param {Sandbox} sandbox @param {Port} listener */
function row(sandbox, { port, address, process }) {
  const options = { kind: "small quiet", unavailable: lacks("exec") };
  const visit = async () => open((await makeLink(sandbox, { port })).url, "_blank", "noopener,noreferrer");
  return h(
    "li",
    {},
    h("strong", {}, code(String(port))),
    h("span", { class: "grow muted" }, process ?? "unknown process", ` on ${address}`),
    button("", () => share(sandbox, port), { ...options, icon: "link", label: `Make a link to port ${port}` }),
    button("Open", visit, { ...options, icon: "open", label: `Open port ${port}` }),
  );
}

/**
 * @param {Sandbox} sandbox
 * @param {{port: number, path?: string, ttl?: number}} asked
 * @returns {Promise<{url: string, expiresAt: string}>}
 */
function makeLink(sandbox, asked) {
  return post(path`sandboxes/${sandbox.sandboxID}/links`, asked);
}

/** @param {Sandbox} sandbox @param {number} [knownPort] */
function share(sandbox, knownPort) {
  const port = h("input", { type: "number", min: 1, max: 65535, required: true, value: knownPort });
  const page = h("input", { value: "/", required: true, spellcheck: "false" });
  const ttl = select([["3600", "1 hour"], ["86400", "1 day"], ["604800", "1 week"]]);
  const link = h("input", { readonly: true, class: "mono" });
  const result = h("div", { class: "slot" });
  const oninput = () => {
    fill(result);
    dialog.setVerb("Make link");
  };
  const dialog = ask({
    title: "Link to a port",
    content: [h("div", { class: "fields", oninput }, field("Port", port), field("Path", page), field("Valid for", ttl)), result],
    verb: "Make link",
    async submit() {
      if (result.hasChildNodes()) return copy(link);
      const made = await makeLink(sandbox, { port: port.valueAsNumber, path: page.value, ttl: Number(ttl.value) });
      link.value = made.url;
      fill(result, field("Link", link, `Anyone who has it can use this port until ${clock(made.expiresAt)}.`));
      link.select();
      dialog.setVerb("Copy");
      return false;
    },
  });
}

/** @param {HTMLInputElement} input */
async function copy(input) {
  input.select();
  // A page that came over plain HTTP has no clipboard API.
  if (isSecureContext) await navigator.clipboard.writeText(input.value);
  else if (!document.execCommand("copy")) throw new Error("The browser would not copy it. Copy the selected link by hand.");
  toast("Link copied.");
  return true;
}
