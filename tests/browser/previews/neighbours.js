// One browser is signed in to two private sandboxes, and the page of one attacks the other.

import assert from "node:assert/strict";
import { browse, postern, screenshot, showsApp } from "./support.js";

const victim = await postern("url", "victim", "3000", "--plain").then((url) => new URL(url));
const backend = await postern("url", "victim", "8080", "--plain").then((url) => new URL(url));
const domain = victim.hostname.replace(/^[^.]+\./, "");
const hasFetchMetadata = victim.protocol === "https:" || domain === "localhost";

/** In a page: tries every way to load `url`, and returns those that worked. */
async function tryToLoad({ url, script, image, referrerPolicy }) {
  const element = (tag, src) =>
    new Promise((onload, onerror) => {
      document.body.append(Object.assign(document.createElement(tag), { referrerPolicy, onload, onerror, src }));
    });
  const read = async (target, options) => {
    const response = await fetch(target, { referrerPolicy, ...options });
    if (!response.ok) throw new Error("refused");
  };
  const ways = {
    fetch: () => read(url, { credentials: "include" }),
    preflighted: () => read(url, { credentials: "include", method: "PUT", headers: { "x-mine": "1" } }),
    blind: () => read(url, { credentials: "include", mode: "no-cors", method: "POST" }),
    cached: () => read(script, { cache: "force-cache" }),
    script: () => element("script", script),
    image: () => element("img", image),
    socket: () =>
      new Promise((onmessage, onerror) => {
        Object.assign(new WebSocket(url.replace("http", "ws")), { onmessage, onerror });
      }),
  };
  const outcomes = await Promise.allSettled(Object.values(ways).map((way) => way()));
  return Object.keys(ways).filter((_, index) => outcomes[index].status === "fulfilled");
}

function targets(origin, query, referrerPolicy) {
  const [script, image] = ["app.js", "logo.svg"].map((name) => `${origin}/${name}${query}`);
  return { url: `${origin}/${query}`, script, image, referrerPolicy };
}

await browse(async (page, context) => {
  const json = (path) => page.evaluate((url) => fetch(url).then((response) => response.json()), path);
  await page.goto(await postern("url", "victim", "3000", "--also", "8080"));
  await showsApp(page);
  assert.equal(page.url(), victim.href);
  await page.evaluate(() => fetch("/respond-with?set-cookie=session%3Dvictim"));
  assert.equal(await page.evaluate(() => document.cookie), "session=victim");

  // The same attempts succeed from the page that the link was made for.
  const allowed = await page.evaluate(tryToLoad, targets(backend.origin, "?friend", "origin"));
  assert.deepEqual(allowed.filter((way) => way !== "cached"), ["fetch", "preflighted", "script", "image", "socket"]);

  const hostile = await context.newPage();
  const visit = async (url) => {
    await hostile.goto(url);
    await showsApp(hostile);
  };
  await visit(await postern("url", "hostile", "3000"));
  const home = hostile.url();
  for (const policy of ["origin", "no-referrer"]) {
    for (const origin of [victim.origin, backend.origin]) {
      assert.deepEqual(await hostile.evaluate(tryToLoad, targets(origin, "?attack", policy)), []);
    }
    const cached = { ...targets(victim.origin, "", policy), url: `${victim}?attack` };
    assert.deepEqual(await hostile.evaluate(tryToLoad, cached), []);

    // Without Fetch Metadata, a navigation that hides its referrer looks like a typed address.
    const isRecognised = hasFetchMetadata || policy === "origin";
    const mark = isRecognised ? "attack" : "unrecognised";
    const add = (html) => hostile.evaluate((text) => document.body.insertAdjacentHTML("beforeend", text), html);
    await hostile.evaluate(
      ([src, referrerPolicy]) =>
        new Promise((onload) => {
          document.body.append(Object.assign(document.createElement("iframe"), { referrerPolicy, onload, src }));
        }),
      [`${victim}?${mark}`, policy],
    );
    assert.notEqual(await hostile.frames().at(-1).evaluate(() => document.querySelector("h1")?.textContent), "App");
    for (const method of policy === "origin" ? ["post", "get"] : ["post"]) {
      const rel = policy === "origin" ? "" : "noreferrer";
      await add(`<form method=${method} action="${victim}attack" rel="${rel}"><button>Send</button></form>`);
      const [response] = await Promise.all([hostile.waitForNavigation(), hostile.click("button")]);
      assert.equal(response.status(), 403);
      if (method === "get") await screenshot(hostile, "confirm");
      await visit(home);
    }
  }

  const api = new URL(`${victim.protocol}//${domain}:${victim.port}/sandboxes`);
  const reachesApi = (url) => fetch(url, { credentials: "include" }).then(() => true, () => false);
  assert.equal(await hostile.evaluate(reachesApi, api.href), false);

  const names = (await context.cookies(victim.href)).map((cookie) => cookie.name).filter((name) => name !== "session");
  await hostile.evaluate(
    async ([parent, gateways]) => {
      const respondWith = (headers) => fetch(`/respond-with?${new URLSearchParams(headers)}`);
      await respondWith({ "set-cookie": `session=hostile; Domain=${parent}; Path=/headers` });
      await respondWith({ "clear-site-data": '"cookies"' });
      for (const name of gateways) document.cookie = `${name}=9999999999.0; Domain=${parent}; Path=/headers`;
    },
    [domain, names],
  );
  assert.equal(await hostile.evaluate(() => document.cookie), "");
  assert.equal((await json("/headers")).cookie, "session=victim");
  const seen = await json("/seen");
  assert.ok(seen.includes("/?friend"));
  assert.deepEqual(seen.filter((path) => path.includes("attack")), []);

  // A person who did mean to follow a link gets there with one more click.
  await hostile.evaluate((url) => location.assign(url), `${victim}meant`);
  await hostile.getByRole("link", { name: "Open it" }).click();
  await showsApp(hostile);

  await postern("token", "victim", "--rotate");
  assert.equal((await page.reload()).status(), 403);
});
