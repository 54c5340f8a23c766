// A private preview in another site's frame, behind a balancer that ends TLS.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { request as forward } from "node:http";
import { createServer } from "node:https";
import { browse, postern, screenshot, showsApp } from "./support.js";

const redirects = [];

function balance(request, response) {
  const url = new URL(request.url, `https://${request.headers.host}`);
  if (!url.hostname.endsWith(".sandboxes.example.test")) {
    const [src, policy] = ["src", "policy"].map((name) => url.searchParams.get(name));
    const frame = `<iframe width=700 height=420 referrerpolicy="${policy}" src="${src}"></iframe>`;
    return response.writeHead(200, { "content-type": "text/html" }).end(frame);
  }
  const headers = { ...request.headers, "x-forwarded-for": "192.0.2.7", "x-forwarded-proto": "https" };
  const options = { host: "127.0.0.1", port: 7070, method: request.method, path: request.url, headers };
  const relay = (answer) => {
    if (answer.headers.location) redirects.push(answer.headers.location);
    answer.pipe(response.writeHead(answer.statusCode, answer.headers));
  };
  request.pipe(forward(options, relay));
}

const [cert, key] = [process.env.TEST_CERTIFICATE, process.env.TEST_KEY].map((path) => readFileSync(path));
const balancer = createServer({ cert, key }, balance);
await new Promise((listening) => balancer.listen(8443, "127.0.0.1", listening));
balancer.unref();

async function embed(page, site, src, policy = "origin") {
  await page.goto(`https://${site}:8443/?${new URLSearchParams({ src, policy })}`);
  return page.frameLocator("iframe");
}

const link = await postern("url", "victim", "3000");
const plain = await postern("url", "victim", "3000", "--plain");

await browse(async (page) => {
  await showsApp(await embed(page, "app.product.test", link));
  assert.deepEqual(redirects, [`${new URL(plain).origin}/`]);
  const fetchInFrame = (url) =>
    page.frames()[1].evaluate((target) => fetch(target, { credentials: "include" }).then((answer) => answer.json()), url);
  const headers = await fetchInFrame("/headers");
  assert.equal(headers["x-forwarded-for"], "192.0.2.7, 127.0.0.1");
  assert.equal(headers["x-forwarded-proto"], "https");
  assert.equal(headers.cookie, undefined);

  const both = await postern("url", "victim", "3000", "--also", "8080");
  await showsApp(await embed(page, "app.product.test", both));
  assert.match((await fetchInFrame(`${new URL(plain).origin.replace("3000", "8080")}/headers`)).host, /^8080-/);
  await showsApp(await embed(page, "app.product.test", link, "no-referrer"));
  assert.ok(redirects.every((url) => url.startsWith("https://")));

  // A cookie that has run out is not taken for a blocked one.
  const brief = await postern("url", "victim", "4000", "--ttl", "8s");
  const closed = await postern("url", "victim", "4000", "--plain");
  await (await embed(page, "app.product.test", brief)).getByText("Nothing is listening").waitFor();
  await page.waitForTimeout(8600);
  for (const url of [brief, closed]) await (await embed(page, "app.product.test", url)).getByText("This link has expired").waitFor();

  // The cookie belongs to that site's frames alone.
  await (await embed(page, "app.stranger.test", plain)).getByText("This preview is private").waitFor();
  await (await embed(page, "app.stranger.test", link)).getByText("cannot be shown here").waitFor();
  const seen = async () => {
    await showsApp(await embed(page, "app.product.test", link));
    return (await fetchInFrame("/seen")).filter((path) => path.includes("hidden"));
  };
  const hidden = await postern("url", "victim", "3000", "--path", "/hidden");
  await embed(page, "app.stranger.test", hidden, "no-referrer");
  await page.waitForTimeout(2000);
  assert.deepEqual(await seen(), []);
  assert.equal((await page.goto(plain)).status(), 403);
});

await browse(
  async (page) => {
    redirects.length = 0;
    await (await embed(page, "app.product.test", link)).getByText("blocks cookies").waitFor();
    assert.equal(redirects.length, 1);
    await screenshot(page, "blocked");
  },
  { blocksAllCookies: true },
);
