// The gateway's own pages, as a person meets them.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { browse, postern, screenshot, showsApp } from "./support.js";

await browse(async (page) => {
  const shows = async (name, url, status, title) => {
    assert.equal((await page.goto(url)).status(), status);
    assert.equal(await page.locator("h1").textContent(), title);
    assert.equal(await page.locator("img, script").count(), 0);
    await screenshot(page, name);
  };
  const plain = await postern("url", "victim", "3000", "--plain");
  await shows("private", `${plain}/<img src=x>`, 403, "This preview is private");
  await shows("missing", plain.replace("3000-", "3000-no"), 502, "There is no such sandbox");
  const brief = await postern("url", "victim", "3000", "--ttl", "1s");
  // Its end is rounded to the nearest second.
  await sleep(1600);
  await shows("expired", brief, 403, "This link has expired");

  await shows("mistyped", plain.replace("3000-", "3000"), 404, "This address is mistyped");

  // A cookie that has expired says so, and cuts no longer one short.
  const visitBriefly = async () => {
    await page.goto(await postern("url", "victim", "3000", "--ttl", "6s"));
    await showsApp(page);
    await sleep(6600);
  };
  await visitBriefly();
  await shows("ran-out", plain, 403, "This link has expired");
  await page.goto(await postern("url", "victim", "3000", "--ttl", "14d"));
  await visitBriefly();
  assert.equal((await page.goto(plain)).status(), 200);

  await page.goto(await postern("url", "victim", "4000", "--also", "3000"));
  await page.getByText("Nothing is listening").waitFor();
  await shows("closed", page.url(), 502, "Nothing is listening on port 4000");
  assert.deepEqual(await page.locator("td a").allTextContents(), ["3000"]);
  await page.getByText("8080, which needs another link").waitFor();
  await page.getByRole("link", { name: "3000" }).click();
  await showsApp(page);
});
