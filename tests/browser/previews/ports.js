// In each of the given sandboxes, a page on port 3000 uses port 8080 as it would on a laptop.

import assert from "node:assert/strict";
import { browse, postern, showsApp } from "./support.js";

/** In a page. */
async function call([url, options]) {
  const answer = await fetch(url, { credentials: "include", ...options });
  return { text: await answer.text(), total: answer.headers.get("x-total") };
}

/** In a page. */
function embed([tag, src]) {
  return new Promise((settle) => {
    const outcomes = { onload: () => settle("loaded"), onerror: () => settle("failed") };
    document.body.append(Object.assign(document.createElement(tag), { referrerPolicy: "no-referrer", ...outcomes, src }));
  });
}

await browse(async (page) => {
  const apis = [];
  for (const sandbox of process.argv.slice(2)) {
    const api = new URL(await postern("url", sandbox, "8080", "--plain")).href;
    await page.goto(await postern("url", sandbox, "3000"));
    await showsApp(page);
    await page.evaluate(call, [`${api}unlinked`, { method: "DELETE", headers: { "x-mine": "yes" } }]).catch(() => {});
    await page.goto(await postern("url", sandbox, "3000", "--also", "8080"));
    await showsApp(page);
    for (const other of apis) await assert.rejects(page.evaluate(call, [`${other}headers`]));

    const login = new URLSearchParams({ "set-cookie": "session=1; Path=/; HttpOnly; SameSite=Lax", "x-total": 7 });
    assert.equal((await page.evaluate(call, [`${api}respond-with?${login}`, { method: "POST" }])).total, "7");
    const { text } = await page.evaluate(call, [`${api}headers`, { method: "PUT", headers: { "x-mine": "yes" } }]);
    assert.deepEqual([JSON.parse(text).cookie, JSON.parse(text)["x-mine"]], ["session=1", "yes"]);

    assert.equal(await page.evaluate(embed, ["img", `${api}logo.svg?size=9`]), "loaded");
    assert.equal(await page.evaluate(embed, ["script", `${api}app.js?`]), "loaded");
    const seen = JSON.parse((await page.evaluate(call, [`${api}seen`])).text);
    assert.equal(seen.filter((path) => path === "/unlinked").length, Number(sandbox === "public"), "only a public server's own preflight");
    assert.deepEqual(seen.filter((path) => path !== "/favicon.ico").slice(-3), ["/logo.svg?size=9", "/app.js?", "/seen"]);
    apis.push(api);
  }
});
