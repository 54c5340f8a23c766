// Vite, unconfigured, in the sandbox `dev`.

import assert from "node:assert/strict";
import { browse, postern, screenshot } from "./support.js";

const state = async () => JSON.parse(await postern("inspect", "dev", "--json")).state;
const visit = (page, url) => page.goto(url, { waitUntil: "commit" });
const text = `Edited at ${Date.now()}`;

await browse(async (page) => {
  await postern("freeze", "dev");
  assert.equal((await visit(page, await postern("url", "dev", "5173", "--plain"))).status(), 403);
  assert.equal(await state(), "frozen");

  const statuses = [];
  page.on("response", (response) => response.request().isNavigationRequest() && statuses.push(response.status()));
  const openLink = async () => {
    await visit(page, await postern("url", "dev", "5173", "--path", "/#/inbox"));
    if (process.argv.includes("--slow-wake")) await screenshot(page, "waking");
  };
  await Promise.all([page.waitForEvent("console", (message) => message.text() === "[vite] connected."), openLink()]);
  await page.locator("h1#title:not(:empty)").waitFor();
  assert.equal(new URL(page.url()).hash, "#/inbox");
  if (process.argv.includes("--slow-wake")) assert.ok(statuses.includes(503), `no waiting page among ${statuses}`);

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
