// Asks for an API key.

import { ApiError, request, storeKey } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { reasonOf } from "../lib/format.js";
import { busy, code, field, notice } from "../ui/widgets.js";
import { brand } from "./frame.js";

const LOCAL_HOSTS = /^(localhost|.*\.localhost|127\.[\d.]+|\[::1\])$/;
const NOT_A_KEY = "The gateway does not accept this key. It may be mistyped, expired or revoked.";

/**
 * @param {(key: import("../lib/key.js").Key) => void} enter
 * @param {string} [reason] Why the last key was dropped.
 */
export function signInPage(enter, reason) {
  const input = h("input", { type: "password", required: true, autocomplete: "off", spellcheck: "false" });
  const submit = h("button", { class: "button primary" }, "Sign in");
  const failure = h("div", { class: "slot" }, reason && notice("bad", reason));

  async function signIn() {
    const key = input.value.trim();
    // Nothing else can be put in a header.
    if (!/^[!-~]+$/.test(key)) throw new Error(NOT_A_KEY);
    const described = await (await request("GET", "key", { key })).json();
    storeKey(key);
    enter(described);
  }

  /** @param {Event} event */
  function onsubmit(event) {
    event.preventDefault();
    busy(submit, signIn).catch((error) => {
      fill(failure, notice("bad", error instanceof ApiError && error.status === 401 ? NOT_A_KEY : reasonOf(error)));
      input.select();
    });
  }

  const isExposed = location.protocol === "http:" && !LOCAL_HOSTS.test(location.hostname);
  const form = h(
    "form",
    { class: "card stack", onsubmit },
    h("h1", {}, "Sign in"),
    isExposed && notice("warn", "This page came over plain HTTP, so the key would cross the network unencrypted."),
    field("API key", input, "It stays in this tab until you close it or sign out."),
    failure,
    submit,
  );
  const help = h("p", { class: "hint" }, code("sudo postern env"), " prints the admin key.");
  return h("main", { class: "sign-in" }, brand(), form, help);
}
