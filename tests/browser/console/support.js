// A browser on the console of the test's gateway, which fails a step on anything that it should
// never see: an uncaught error, a policy violation, a script's dialog or a request to another host.

import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { chromium } from "playwright-core";
import { outlastReloads } from "../navigation.js";

export const ORIGIN = "http://127.0.0.1:7070";
export const ADMIN_KEY = readFileSync(join(process.env.POSTERN_HOME, "admin.key"), "utf8").trim();
export const MARKUP = `<img src=x onerror="alert(1)"><script>alert(2)</script>`;
const BINARY = process.env.POSTERN_TEST_BINARY;
const TIMEOUT_MS = 120_000;

const onPath = process.env.PATH.split(delimiter).map((folder) => join(folder, "chromium"));
const browser = await chromium.launch({
  executablePath: onPath.find(existsSync) ?? assert.fail("chromium is not on PATH; run tools/packages test"),
  args: ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"],
});
const mishaps = [];
const guards = [];
let latestPage;

export async function newPage(options = {}) {
  const context = await browser.newContext({ viewport: { width: 1280, height: 800 }, ...options });
  context.setDefaultTimeout(TIMEOUT_MS);
  const page = outlastReloads(await context.newPage());
  const expectOurs = (url) => new URL(url).host === new URL(ORIGIN).host || mishaps.push(`a request to ${url}`);
  page.on("request", (request) => expectOurs(request.url()));
  page.on("websocket", (socket) => expectOurs(socket.url()));
  page.on("pageerror", (error) => mishaps.push(error.stack));
  page.on("console", (message) => /Content.Security.Policy|Trusted ?(Type|HTML)/i.test(message.text()) && mishaps.push(message.text()));
  page.on("dialog", (dialog) => {
    if (dialog.type() !== "beforeunload") mishaps.push(`a dialog: ${dialog.message()}`);
    return dialog.accept();
  });
  return (latestPage = page);
}

export async function signIn(key = ADMIN_KEY, options = {}) {
  const page = await newPage(options);
  await page.goto(ORIGIN);
  await page.getByLabel("API key").fill(key);
  await page.keyboard.press("Enter");
  await page.getByRole("navigation", { name: "Sections" }).waitFor();
  return page;
}

export function visit(page, place) {
  latestPage = page;
  return page.goto(`${ORIGIN}/console#/${place}`);
}

export function button(within, name) {
  return within.getByRole("button", { name, exact: typeof name === "string" });
}

export function see(within, text) {
  return within.getByText(text).filter({ visible: true }).first().waitFor();
}

/** Presses a dialog's button, and waits for it to succeed. */
export async function confirm(page, verb) {
  const dialog = page.getByRole("dialog");
  await button(dialog, verb).click();
  await dialog.waitFor({ state: "hidden" });
}

/** Presses Tab until the focus is on `target`, which must then show it. */
export async function tabTo(page, target) {
  await target.waitFor();
  for (let presses = 0; presses < 60; presses++) {
    if (await target.evaluate((element) => element === document.activeElement)) {
      assert.notEqual(await target.evaluate((element) => getComputedStyle(element).outlineStyle), "none");
      return;
    }
    await page.keyboard.press("Tab");
  }
  assert.fail(`Tab never reaches ${target}`);
}

/** Every control has a name, no text became an element, and nothing is wider than the window. */
export async function expectSoundPage(page) {
  const unnamed = (await page.locator("body").ariaSnapshot()).match(/^\s*- (button|link|textbox|searchbox|combobox|checkbox|radio|spinbutton|img)(:|$| \[).*/gm);
  assert.equal(unnamed, null, page.url());
  assert.equal(await page.locator("main :is(img, script, iframe, b), dialog :is(img, script, iframe, b)").count(), 0);
  const overflow = await page.evaluate(() => document.documentElement.scrollWidth - innerWidth);
  assert.ok(overflow <= 0, `${page.url()} is ${overflow} px too wide`);
}

/** Saves the page in light and dark, if POSTERN_TEST_SCREENSHOTS names a folder. */
export async function screenshot(page, name) {
  const folder = process.env.POSTERN_TEST_SCREENSHOTS;
  for (const colorScheme of folder ? ["dark", "light"] : []) {
    await page.emulateMedia({ colorScheme });
    await page.screenshot({ path: join(folder, `${name}-${colorScheme}.png`), fullPage: true });
  }
}

export async function until(what, condition) {
  const deadline = Date.now() + TIMEOUT_MS;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, `gave up waiting until ${what}`);
    await sleep(100);
  }
}

export async function api(method, path, body, key = ADMIN_KEY) {
  const text = typeof body === "string" ? body : JSON.stringify(body);
  const response = await fetch(ORIGIN + path, { method, headers: { "X-API-Key": key }, body: text });
  const answer = await response.text();
  assert.ok(response.ok, `${method} ${path}: ${answer}`);
  return response.headers.get("Content-Type") === "application/json" ? JSON.parse(answer) : answer;
}

export async function postern(...words) {
  return (await promisify(execFile)(BINARY, words, { timeout: 4 * TIMEOUT_MS })).stdout.trim();
}

/** A guarded shell. `run` resolves to the last line that a command prints. */
export async function guard(name, ...flags) {
  const child = spawn(BINARY, ["guard", "--name", name, ...flags, "--", "sh"], { stdio: ["pipe", "pipe", "inherit"] });
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  const run = async (command) => {
    child.stdin.write(`echo "$({ ${command}; } 2>&1 </dev/null | tail -n 1)"\n`);
    return (await lines.next()).value;
  };
  guards.push(child);
  assert.equal(await run("echo ready"), "ready");
  return { run, get: (url) => run(`curl -sS --max-time 60 ${url}`), end: () => child.stdin.end() };
}

/** Runs steps that build on each other, as far as the first failure. */
export async function story(steps) {
  try {
    for (const [name, step] of Object.entries(steps)) {
      const started = Date.now();
      await step();
      assert.deepEqual(mishaps, []);
      console.log(`ok: ${name} (${Date.now() - started} ms)`);
    }
  } catch (error) {
    console.error(mishaps, await latestPage?.locator("body").innerText().catch(String));
    throw error;
  } finally {
    for (const child of guards) child.stdin.end();
    await browser.close();
  }
}
