// A long log, which tests/e2e/console.rs has written, and the pages that list things.

import assert from "node:assert/strict";
import { api, button, confirm, expectSoundPage, guard, MARKUP, screenshot, see, signIn, story, until, visit } from "./support.js";

const REPEATS = Number(process.argv[2]).toLocaleString("en");
const rowOf = (text) => page.getByRole("row").filter({ hasText: text });
let page;

await story({
  async "a search finds one upload in the whole log, with its bytes and address"() {
    page = await signIn(undefined, { locale: "en" });
    await visit(page, "network");
    await page.getByRole("searchbox", { name: "Target or rule" }).fill("/upload");
    await button(page, "Details of PUT https://drop.example.test/upload").click();
    await see(page.getByRole("dialog"), "3 MiB sent");
    await see(page.getByRole("dialog"), "198.51.100.9");
    await page.keyboard.press("Escape");
    await page.getByRole("combobox", { name: "Period" }).selectOption("3600000");
    await see(page, "Nothing matches in the last hour");
  },

  async "an ended sandbox is found by its name, and together with a host"() {
    const ended = await guard("ended", "--policy", "none");
    await ended.get("https://one.example.test/");
    await ended.get("https://two.example.test/");
    ended.end();
    await until("it has ended", async () => (await api("GET", "/sandboxes")).length === 0);
    await page.getByRole("searchbox", { name: "Target or rule" }).fill("");
    await page.getByRole("searchbox", { name: "Sandbox" }).fill("ended");
    await page.getByRole("searchbox", { name: "Host" }).fill("two.example.test");
    await until("one row is left", async () => (await page.locator(".target").allTextContents()).join() === "two.example.test");
  },

  async "hosts are counted, new and denied ones are marked, and each leads to its records"() {
    await visit(page, "hosts");
    await see(rowOf("packages.example.test"), REPEATS);
    assert.equal(await rowOf("packages.example.test").locator(".badge").count(), 0);
    await see(rowOf("drop.example.test"), "new");
    await see(rowOf("two.example.test"), "denial");
    await page.getByRole("combobox", { name: "Measure" }).selectOption("sent");
    assert.equal(await page.locator("td a.name").first().textContent(), "drop.example.test");
    await screenshot(page, "hosts");
    await page.getByRole("link", { name: "packages.example.test" }).click();
    await see(page, "GET https://packages.example.test/index");
    await see(page, `${Math.min(process.argv[2], 20_000).toLocaleString("en")} times`);
    assert.equal(await page.getByRole("combobox", { name: "Period" }).inputValue(), "86400000");
    await page.setViewportSize({ width: 360, height: 800 });
    await see(rowOf("packages.example.test"), "sandbox0");
    await see(rowOf("packages.example.test"), /\d:\d\d:\d\d/);

    await page.getByRole("searchbox", { name: "Host" }).fill("example.test");
    await see(page, "*.example.test");
    assert.equal(new URL(page.url()).hash, "#/network");
    await page.goBack();
    await until("the choice is back", async () => (await page.getByRole("combobox", { name: "Measure" }).inputValue()) === "sent");
  },

  async "an admin sees every owner's secrets, policies, keys and use"() {
    const { key } = await api("POST", "/keys", { scopes: ["read", "policy", "secrets"], owner: "alice", name: "laptop" });
    await api("PUT", "/secrets/drop", { value: "made-up-value", hosts: ["drop.example.test"] }, key);
    await api("PUT", "/policies/hers", JSON.stringify({ allow: [{ host: "a.example.test", name: MARKUP }] }), key);
    await api("PATCH", "/owners/alice/limits", { caps: { running: 7 } });
    await visit(page, "usage");
    await page.getByRole("combobox", { name: "Owner" }).selectOption("alice");
    await see(page, "of 7");
    const app = await guard("app", "--policy", "none");
    await app.get("https://api.example.test/");
    await api("POST", "/sandboxes/app/grants", { entry: "docs.example.test", seconds: 3600 });
    const sights = {
      hosts: "drop.example.test",
      requests: "Nothing waits",
      usage: "may use, and have used",
      secrets: "PUT https://drop.example.test/upload",
      policies: "alice/hers",
      "policies/alice%2Fhers": "current",
      keys: "laptop",
      templates: "No build is running",
      audit: "PUT /secrets/drop",
      network: "api.example.test",
      sandboxes: "app",
      "sandboxes/app/policy": "docs.example.test",
    };
    for (const [place, text] of Object.entries(sights)) {
      await visit(page, place);
      for (const width of [360, 1280]) {
        await page.setViewportSize({ width, height: 800 });
        await see(page.getByRole("main"), text);
        await expectSoundPage(page);
        await screenshot(page, `${place.replace(/\W/g, "-")}-${width}`);
      }
      assert.doesNotMatch(await page.content(), /made-up-value/);
    }
    await visit(page, "audit");
    await api("DELETE", `/sandboxes/${(await api("GET", "/sandboxes/app")).sandboxID}`);
    await page.getByRole("searchbox").fill("app");
    await until("its kill is found by its name", async () => (await rowOf("sandbox app (").count()) === 3);
    await visit(page, "keys");
    await button(page, "Revoke the key laptop").click();
    await confirm(page, "Revoke");
    await assert.rejects(api("GET", "/key", undefined, key));
  },
});
