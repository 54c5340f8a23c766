// An application whose service worker answers every navigation, in the sandbox `offline`.

import assert from "node:assert/strict";
import { browse, postern, showsApp } from "./support.js";

await browse(async (page) => {
  const status = () => page.evaluate(() => fetch("/seen").then((answer) => answer.status));
  await page.goto(await postern("url", "offline", "3000"));
  await showsApp(page);
  await page.evaluate(() => navigator.serviceWorker.register("/worker.js").then(() => {}));
  await page.waitForFunction(() => navigator.serviceWorker.controller?.state === "activated");

  await postern("token", "offline", "--rotate");
  await page.goto(await postern("url", "offline", "3000", "--plain"));
  assert.equal(await page.locator("h1").textContent(), "App", "the worker answers");
  assert.equal(await status(), 403);

  await page.goto(await postern("url", "offline", "3000", "--path", "/inbox"));
  await showsApp(page);
  assert.equal(new URL(page.url()).pathname, "/inbox");
  assert.equal(await status(), 200);
});
