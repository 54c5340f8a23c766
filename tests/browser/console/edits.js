// No edit is lost, and the screen claims only what happened.

import assert from "node:assert/strict";
import { api, button, confirm, guard, ORIGIN, see, signIn, story, until, visit } from "./support.js";

const editorOf = (tab) => tab.getByRole("textbox", { name: "Policy as YAML" });
const isWrite = (route) => route.request().method() === "PUT";
let page, other;

async function review(tab, text) {
  await editorOf(tab).fill(text);
  await button(tab, "Review changes…").click();
  await see(tab.getByRole("dialog"), "Effect on traffic");
}

await story({
  async "a draft remembers what it is an edit of"() {
    await api("PUT", "/policies/team", "allow: [a.example.test]");
    page = await signIn();
    await visit(page, "policies/team");
    await editorOf(page).fill("allow: [b.example.test]");
    await page.getByRole("link", { name: "Usage" }).click();
    await api("PUT", "/policies/team", "{allow: [a.example.test], deny: [paste.example.test]}");
    await page.goBack();
    await see(page, "since you began to edit it");
    await button(page, "Review changes…").click();
    await see(page.getByRole("dialog"), "- deny: paste.example.test");
    await button(page, "Replace their change").waitFor();
    await page.keyboard.press("Escape");

    await button(page, "Discard edits").click();
    await button(page, "Cancel").click();
    assert.equal(await editorOf(page).inputValue(), "allow: [b.example.test]");
    await button(page, "Discard edits").click();
    await confirm(page, "Discard");
    assert.match(await editorOf(page).inputValue(), /paste/);
    await api("PUT", "/policies/team", "allow: [c.example.test]");
    await until("it shows the new text", async () => /c\.example/.test(await editorOf(page).inputValue()));
  },

  async "of two that apply at once, one is told that it did not"() {
    await guard("app", "--policy", "none");
    other = await signIn();
    for (const [place, route] of [["policies/team", "/policies/team"], ["sandboxes/app/policy", "/sandboxes/app/policy"]]) {
      const tabs = [page, other];
      for (const [index, tab] of tabs.entries()) {
        await visit(tab, place);
        await review(tab, `deny: [tab${index}.example.test]`);
      }
      await Promise.all(tabs.map((tab) => button(tab, "Apply").click()));
      await until("one has won", async () => /tab\d/.test(JSON.stringify(await api("GET", route))));
      const winner = Number(JSON.stringify(await api("GET", route)).match(/tab(\d)/)[1]);
      await tabs[winner].getByRole("dialog").waitFor({ state: "hidden" });
      await see(tabs[1 - winner].getByRole("dialog"), "yours was not applied");
    }
  },

  async "a write whose reply is lost is found to have been applied"() {
    page = await signIn();
    await visit(page, "policies/team");
    await page.route("**/policies/team?*", async (route) => (isWrite(route) ? route.fetch().then(() => route.abort()) : route.fallback()));
    await review(page, "allow: [d.example.test]");
    await confirm(page, "Apply");
    await see(page, "The stored policy team is in force.");
    await page.unrouteAll();
  },

  async "a revision is brought back, and a working dialog offers no cancelling"() {
    const held = Promise.withResolvers();
    await page.route("**/policies/team?*", (route) => held.promise.then(() => route.fallback()));
    await button(page, "Revert to 2").click();
    await see(page.getByRole("dialog"), "+ deny: paste.example.test");
    await button(page, "Revert").click();
    await button(page, "Continue in the background").click();
    held.resolve();
    await until("it is stored", async () => (await api("GET", "/policies/team")).deny?.length === 1);
  },

  async "a hung request is announced, a 503 signs nobody out, and toasts end with the session"() {
    await page.route("**/sandbox-overview?*", () => {});
    await visit(page, "sandboxes");
    await see(page, "may be out of date");
    await page.unrouteAll({ behavior: "ignoreErrors" });
    await page.route(`${ORIGIN}/key`, (route) => route.fulfill({ status: 503 }), { times: 1 });
    await page.reload();
    await see(page, "1 sandbox, 1 running");
    await page.getByRole("link", { name: "app" }).click();
    await button(page, "Snapshot").click({ force: true });
    await see(page.getByRole("status"), "has no VM");
    await button(page, "Sign out").click();
    assert.equal(await page.locator(".toast").count(), 0);
  },
});
