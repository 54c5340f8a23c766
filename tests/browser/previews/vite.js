// Vite, unconfigured, in the sandbox `dev`.

import assert from "node:assert/strict";
import { browse, postern, screenshot } from "./support.js";

const state = async () => JSON.parse(await postern("inspect", "dev", "--json")).state;
const text = `Edited at ${Date.now()}`;

await browse(async (page) => {
  await postern("freeze", "dev");
  assert.equal((await page.goto(await postern("url", "dev", "5173", "--plain"))).status(), 403);
  assert.equal(await state(), "frozen");

  const connected = page.waitForEvent("console", (message) => message.text() === "[vite] connected.");
  const statuses = [];
  page.on("response", (response) => response.request().isNavigationRequest() && statuses.push(response.status()));
  await page.goto(await postern("url", "dev", "5173"));
  if (process.argv.includes("--slow-wake")) {
    assert.deepEqual(statuses.slice(0, 2), [302, 503]);
    await screenshot(page, "waking");
  }
  await connected;
  await page.locator("h1#title:not(:empty)").waitFor();

  await page.evaluate(() => (window.isSamePage = true));
  await postern("exec", "dev", "--", "sh", "-c", `echo 'export default "${text}"' > app/title.js`);
  await page.getByText(text).waitFor();
  assert.equal(await page.evaluate(() => window.isSamePage), true, "a reload is no hot update");

  // Vite's client also reloads once it finds its server again, and may get there first.
  await postern("freeze", "dev");
  await page.evaluate(() => window.isSamePage && location.reload()).catch(() => {});
  await page.waitForFunction((expected) => !window.isSamePage && document.body?.innerText === expected, text);
  assert.equal(await state(), "running");

  await page.goto(await postern("url", "dev", "4000"));
  await page.getByRole("cell", { name: "<img src=x>" }).waitFor();
  assert.equal(await page.locator("img").count(), 0);
  await screenshot(page, "programs");
});
