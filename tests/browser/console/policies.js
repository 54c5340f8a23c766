// Signing in, decisions, policies and keys, with guarded commands for sandboxes.

import assert from "node:assert/strict";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { toYaml } from "../../../console/policy/yaml.js";
import { ADMIN_KEY, api, button, confirm, expectSoundPage, guard, MARKUP, newPage, ORIGIN, postern, see, signIn, story, tabTo, until, visit } from "./support.js";

const ROOT = new URL("../../../", import.meta.url);
const TEAM = "allow: [{host: files.example.test, methods: [GET], paths: [/public/**]}]";
const LOOKUP = `
import socket, sys
label, server = sys.argv[1].encode(), open("/etc/resolv.conf").read().split("nameserver")[1].split()[0]
client = socket.socket(type=socket.SOCK_DGRAM)
client.settimeout(30)
client.sendto(bytes([0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, len(label)]) + label + b"\\4test" + bytes([0, 0, 1, 0, 1]), (server, 53))
client.recv(512)
`;
const policyOf = (name) => api("GET", `/sandboxes/${name}/policy`);
let page, solo, one, two;

await story({
  async "every file is served as it is, under a strict policy"() {
    const names = readdirSync(new URL("console", ROOT), { recursive: true }).filter((name) => /\.(m?js|css|svg)$/.test(name));
    assert.ok(names.includes("main.js"));
    for (const name of names) {
      const served = await (await fetch(`${ORIGIN}/console/${name}`)).text();
      assert.ok(served === readFileSync(new URL(`console/${name}`, ROOT), "utf8"), `${name} is not embedded`);
    }
    for (const path of ["/", "/console/"]) assert.equal((await fetch(ORIGIN + path)).url, `${ORIGIN}/console`);
    const { headers } = await fetch(`${ORIGIN}/console`);
    const directives = headers.get("Content-Security-Policy").split("; ");
    for (const wanted of ["default-src 'none'", "script-src 'self'", "connect-src 'self'", "frame-ancestors 'none'"]) {
      assert.ok(directives.includes(wanted), wanted);
    }
    assert.equal((await fetch(`${ORIGIN}/console`, { headers: { "If-None-Match": headers.get("ETag") } })).status, 304);
    assert.equal((await fetch(`${ORIGIN}/console/..%2FCargo.toml`)).status, 404);
  },

  async "a wrong key is refused, and the right one is kept only in the tab"() {
    page = await newPage();
    await page.goto(ORIGIN);
    await page.getByLabel("API key").waitFor();
    await page.keyboard.type("not-a-key\n");
    await see(page.getByRole("alert"), "does not accept this key");
    await page.keyboard.type(`${ADMIN_KEY}\n`);
    await see(page, "No sandboxes yet");
    await page.reload();
    await see(page, "No sandboxes yet");
    assert.deepEqual(await page.context().storageState(), { cookies: [], origins: [] });
  },

  async "sandboxes appear by themselves"() {
    await api("PUT", "/policies/team", TEAM);
    solo = await guard("solo", "--policy", "none");
    [one, two] = [await guard("one", "--policy", "team"), await guard("two", "--policy", "team")];
    await see(page, "3 sandboxes, 3 running");
    await page.getByRole("searchbox").fill("sol");
    const listsOnlySolo = () => until("it lists solo alone", async () => (await page.locator("td a.name").allTextContents()).join() === "solo");
    await listsOnlySolo();
    await page.getByRole("link", { name: "solo" }).click();
    await see(page, "No traffic yet");
    await page.goBack();
    await listsOnlySolo();
  },

  async "a denial is allowed by keyboard alone, and the retry passes"() {
    await tabTo(page, page.getByRole("link", { name: "solo" }));
    await page.keyboard.press("Enter");
    await see(page, "No traffic yet");
    assert.match(await solo.get("https://api.example.test/"), /Could not resolve/);
    const allow = button(page, "Allow api.example.test");
    await tabTo(page, allow);
    await page.keyboard.press("Enter");
    const dialog = page.getByRole("dialog");
    await see(dialog, "Only solo gets it");
    await page.keyboard.press("Escape");
    assert.deepEqual((await policyOf("solo")).grants, []);
    await solo.get("https://api.example.test/");
    await see(page, /[34] times/);
    assert.ok(await allow.evaluate((element) => element === document.activeElement), "the focus was lost");

    await page.keyboard.press("Enter");
    await see(dialog, "Only solo gets it");
    await expectSoundPage(page);
    await tabTo(page, button(dialog, "Grant"));
    await page.keyboard.press("Enter");
    await see(page, "Allowed now");
    assert.equal(await solo.get("https://api.example.test/"), "hello from api.example.test");
    await see(page.getByRole("row").filter({ hasText: "api.example.test:443" }), "allowed");
    assert.match(await one.get("https://api.example.test/"), /Could not resolve/);
  },

  async "a grant reaches one sandbox, which goes on following its policy"() {
    await visit(page, "network");
    assert.doesNotMatch(await one.get("https://files.example.test/private/a.txt"), /hello/);
    const allow = button(page, "Allow GET https://files.example.test/private/a.txt");
    await allow.hover();
    const place = await allow.boundingBox();
    await one.get("https://shared.example.test/");
    await see(page, "shared.example.test");
    assert.equal((await allow.boundingBox()).y, place.y, "the row moved under the pointer");

    await allow.click();
    await page.getByRole("textbox", { name: "Grant" }).fill("{host: files.example.test, paths: [/other]}");
    await confirm(page, "Grant");
    await see(page, "does not admit GET");
    await allow.click();
    await confirm(page, "Grant");
    await see(page, "Allowed now");
    assert.equal(await one.get("https://files.example.test/private/a.txt"), "hello from files.example.test");
    assert.doesNotMatch(await one.get("https://files.example.test/private/b.txt"), /hello/);
    assert.doesNotMatch(await two.get("https://files.example.test/private/a.txt"), /hello/);

    await postern("policy", "allow", "one", "shared.example.test");
    await button(page, "Allow shared.example.test").click();
    await see(page, "may reach that by now");
    const { name, grants } = await policyOf("one");
    assert.deepEqual([name, grants.length], ["team", 3]);
    await visit(page, "sandboxes/one/policy");
    await button(page, "Revoke shared.example.test").click();
    await confirm(page, "Revoke");
    assert.match(await one.get("https://shared.example.test/"), /Could not resolve/);
  },

  async "a guest's paths and names are text"() {
    // HTTP has no room for a bare `<` in a path, but DNS has in a name.
    const path = '/bold"onclick="alert(1)"&lt;b&gt;%3Cb%3E';
    await two.run(`curl -sg 'https://files.example.test${path}'`);
    await two.run(`python3 -c '${LOOKUP}' '<b>name<img src=x>'`);
    await visit(page, "network");
    const row = page.getByRole("row").filter({ hasText: "bold" });
    assert.equal(await row.locator(".target").textContent(), `GET https://files.example.test${path}`);
    await button(row, /^Allow/).click();
    await see(page.getByRole("dialog"), "Only two gets it");
    await expectSoundPage(page);
    await visit(page, `sandboxes/${encodeURIComponent(`${MARKUP}\u202e`)}`);
    await see(page, `There is no sandbox ${MARKUP}\\u{202e}`);
    await expectSoundPage(page);
  },

  async "the editor shows errors at their lines, runs the tests, and shows the diff first"() {
    await visit(page, "policies/team");
    const editor = page.getByRole("textbox", { name: "Policy as YAML" });
    const markAt = (line) => page.locator(`.mark[data-line="${line}"]`);
    assert.match(await editor.inputValue(), /^allow:\n {2}- \{host: files.example.test/);

    await editor.fill("default: deny\nallow:\n  - host: docs.example.test\n    methds: [GET]\n");
    await see(markAt(4), "methds");
    await see(page.getByRole("list", { name: "Problems" }), "methods");
    await button(page, "Review changes…").click();
    await see(page, "The policy has an error");
    assert.equal(await editor.evaluate((area) => area.value.slice(area.selectionStart)), "methds: [GET]\n");

    const rules = `allow:\n  - {host: docs.example.test, name: ${JSON.stringify(MARKUP)}}\n  - {host: old.example.test, until: 2020-01-01T00:00:00Z}\n`;
    await editor.fill(`${rules}tests:\n  - allow: https://docs.example.test/\n  - allow: https://api.example.test/\n`);
    await see(page, "1 of 2 pass");
    await see(markAt(3), "expired");
    await see(markAt(6), "test fails");
    await page.getByLabel("Target to try").fill("docs.example.test:443");
    await see(page.getByRole("region", { name: "Try a target" }), MARKUP);

    await page.getByRole("link", { name: "Usage" }).click();
    await page.goBack();
    await see(page, "1 of 2 pass");
    await button(page, "Review changes…").click();
    const effects = page.getByRole("list", { name: "Effect on traffic" }).getByRole("listitem");
    await see(effects.filter({ hasText: /^opens/ }), "docs.example.test");
    await see(effects.filter({ hasText: /^closes/ }), "files.example.test");
    await see(page.getByRole("list", { name: "Edits" }), "+ test: allow");
    await see(page.getByRole("dialog"), "1 warning");
    await see(page.getByRole("dialog"), "2 sandboxes at once: two, one");
    await expectSoundPage(page);
    assert.match(await two.get("https://docs.example.test/"), /Could not resolve/);
    await confirm(page, "Apply despite failing tests");
    assert.equal(await two.get("https://docs.example.test/"), "hello from docs.example.test");
  },

  async "a policy is the same after a trip through the editor's YAML"() {
    const names = ["true", "12", "1e3", "a: b", "a #b", "-", "null", " x", "é\u200e", "[x]", "'", '"', "a,b", "*"];
    const odd = { allow: names.map((name, index) => ({ name, host: `[2001:db8::${index + 1}]:22,443` })) };
    writeFileSync("odd.json", JSON.stringify(odd));
    const examples = readdirSync(new URL("policies/examples", ROOT)).filter((name) => name.endsWith(".yaml")).map((name) => new URL(`policies/examples/${name}`, ROOT).pathname);
    for (const source of ["odd.json", "github", "github-readonly", "none", "open", ...examples]) {
      const original = JSON.parse(await postern("policy", "show", source));
      writeFileSync("written.yaml", toYaml(original));
      assert.deepEqual(JSON.parse(await postern("policy", "show", "written.yaml")), original, source);
    }
  },

  async "a policy is made and deleted"() {
    await visit(page, "policies");
    await button(page, "New policy").click();
    await page.keyboard.type("fresh\n");
    await button(page, "Review changes…").click();
    await confirm(page, "Apply");
    assert.deepEqual((await api("GET", "/policies/fresh")).allow, ["api.example.com"]);
    await visit(page, "policies");
    await button(page, "Delete fresh").click();
    await confirm(page, "Delete");
    await page.getByRole("link", { name: "fresh" }).waitFor({ state: "detached" });
  },

  async "every page fits a narrow window, and the theme follows the system until one is chosen"() {
    await page.setViewportSize({ width: 360, height: 700 });
    const pages = { sandboxes: "solo", network: "bold", policies: "team", "policies/team": "1 of 2 pass", usage: "Active CPU", "sandboxes/two": "bold" };
    for (const [place, text] of Object.entries(pages)) {
      await visit(page, place);
      await see(page.getByRole("main"), text);
      await expectSoundPage(page);
    }
    const isDark = () => page.evaluate(() => Number(getComputedStyle(document.documentElement).backgroundColor.match(/\d+/)[0]) < 128);
    assert.equal(await isDark(), false);
    await page.emulateMedia({ colorScheme: "dark" });
    assert.equal(await isDark(), true);
    await button(page, "Theme: system").click();
    await page.reload();
    await button(page, "Theme: light").waitFor();
    assert.equal(await isDark(), false);
  },

  async "a lost connection and an ended sandbox are reported"() {
    await page.context().setOffline(true);
    await see(page.getByRole("alert"), "does not answer");
    await page.context().setOffline(false);
    await page.getByRole("alert").waitFor({ state: "detached" });
    two.end();
    await see(page, "There is no sandbox two");
    await button(page, "Sign out").click();
    await page.getByLabel("API key").waitFor();
    assert.equal(await page.evaluate(() => sessionStorage.length), 0);
  },

  async "what a key cannot do is unavailable, with the reason, and a revoked key is signed out"() {
    const { id, key } = await api("POST", "/keys", { scopes: ["read"] });
    page = await signIn(key);
    await visit(page, "sandboxes/one/network");
    await see(page, "your key lacks");
    const reasons = { Kill: "create", "Allow api.example.test": "policy" };
    for (const [name, scope] of Object.entries(reasons)) {
      assert.ok(await button(page, name).isDisabled());
      await button(page, name).press("Enter");
      await see(page.getByRole("status"), `Your key lacks the ${scope} scope.`);
    }
    assert.equal(await page.getByRole("dialog").count(), 0);
    await api("DELETE", `/keys/${id}`);
    await see(page, "The key has expired or was revoked.");
  },

  async "a grant sees and changes only its sandbox"() {
    await api("PUT", "/sandboxes/one/policy", '"team"');
    page = await signIn((await api("POST", "/keys", { scopes: ["read", "policy"], owner: "visitor", sandboxes: ["one"] })).key);
    await see(page, "1 sandbox, 1 running");
    await visit(page, "policies");
    await see(page, "limited to the sandboxes that it was granted");
    await visit(page, "network");
    await button(page, "Allow api.example.test").click();
    await confirm(page, "Grant");
    assert.equal(await one.get("https://api.example.test/"), "hello from api.example.test");
    assert.equal(await page.getByText("solo").count(), 0);
  },

  async "a bound key cannot widen, and lifting its narrowing comes with a warning"() {
    await api("PUT", "/sandboxes/one/policy", '"team"');
    const { key } = await api("POST", "/keys", { scopes: ["read", "policy"], policy: "team" });
    await api("PUT", "/sandboxes/one/policy", "default: deny", key);
    page = await signIn(key);
    await visit(page, "sandboxes/one/policy");
    await see(page, "not apply them. Your key is bound to the policy team");
    assert.ok(await button(page, "Review changes…").isDisabled());
    page = await signIn();
    await visit(page, "sandboxes/one/policy");
    await button(page, "Review changes…").click();
    await see(page.getByRole("dialog"), "A bound key has narrowed this sandbox");
    await page.keyboard.press("Escape");
    await see(page.getByRole("region", { name: "A narrowing" }), "default: deny");
    await page.getByLabel("Target to try").fill("docs.example.test:443");
    await see(page.getByRole("region", { name: "Try a target" }), "Denied");
  },
});
