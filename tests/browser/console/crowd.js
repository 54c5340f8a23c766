// Very many frozen sandboxes, which tests/e2e/console.rs has made.

import assert from "node:assert/strict";
import { button, expectSoundPage, screenshot, see, signIn, story, until, visit } from "./support.js";

const COUNT = Number(process.argv[2]).toLocaleString("en");
const COPY = "copy0000000000004242";
let page;

await story({
  async "the list counts them all, and a search finds any"() {
    page = await signIn(undefined, { locale: "en" });
    await see(page, `${COUNT} sandboxes, 0 running`);
    await see(page, `The newest 200 of ${COUNT}`);
    await screenshot(page, "crowd");
    await page.getByRole("searchbox").fill(COPY.slice(-16));
    await until("one is left", async () => (await page.locator("td a.name").allTextContents()).join() === COPY);
    await page.getByRole("link", { name: COPY }).click();
    await button(page, `Wake ${COPY}`).waitFor();
    await page.goBack();
    assert.equal(await page.getByRole("searchbox").inputValue(), COPY.slice(-16));
  },

  async "every other page loads"() {
    const sights = {
      requests: "Nothing waits",
      network: "api.example.test",
      hosts: "packages.example.test",
      policies: COUNT,
      secrets: "PUT https://drop.example.test/upload",
      keys: "no key but",
      templates: "base",
      audit: "PUT /secrets/drop",
      usage: COUNT,
    };
    for (const [place, text] of Object.entries(sights)) {
      const started = Date.now();
      await visit(page, place);
      await see(page.getByRole("main"), text);
      await expectSoundPage(page);
      console.log(`${place}: ${Date.now() - started} ms`);
    }
  },
});
