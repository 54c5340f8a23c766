// What the browser scenarios share. tests/e2e/browser.rs runs them inside a world.

import { execFile, execFileSync } from "node:child_process";
import { X509Certificate, createHash } from "node:crypto";
import { mkdirSync, mkdtempSync, readFileSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { promisify } from "node:util";
import { chromium, firefox } from "playwright-core";
import { outlastReloads } from "../navigation.js";

export const TIMEOUT = 180_000;
export const IS_FIREFOX = process.env.TEST_BROWSER === "firefox";

export async function postern(...words) {
  const { stdout } = await promisify(execFile)(process.env.POSTERN_TEST_BINARY, words);
  return stdout.trim();
}

/** Runs `scenario` in a new profile that blocks third-party cookies, or all of them. */
export async function browse(scenario, { blocksAllCookies = false } = {}) {
  const launch = IS_FIREFOX ? launchFirefox : launchChromium;
  const context = await launch(mkdtempSync(resolve("profile-")), blocksAllCookies);
  context.setDefaultTimeout(TIMEOUT);
  try {
    await scenario(outlastReloads(context.pages()[0] ?? (await context.newPage())), context);
  } catch (error) {
    for (const page of context.pages()) console.error(page.url(), await page.locator("body").innerText({ timeout: 5000 }).catch(String));
    throw error;
  } finally {
    await context.close();
  }
}

function options(program) {
  const executablePath = execFileSync("sh", ["-c", `command -v ${program}`], { encoding: "utf8" }).trim();
  return { executablePath, viewport: { width: 900, height: 560 } };
}

function launchChromium(folder, blocksAllCookies) {
  const profile = {
    cookie_controls_mode: 1,
    default_content_setting_values: blocksAllCookies ? { cookies: 2 } : {},
  };
  mkdirSync(join(folder, "Default"));
  writeFileSync(join(folder, "Default/Preferences"), JSON.stringify({ profile }));
  // Ignoring certificate errors outright would also turn the cache off.
  const { publicKey } = new X509Certificate(readFileSync(process.env.TEST_CERTIFICATE));
  const pin = createHash("sha256").update(publicKey.export({ type: "spki", format: "der" }));
  return chromium.launchPersistentContext(folder, {
    ...options("chromium"),
    args: [
      "--disable-gpu",
      "--disable-quic",
      "--host-resolver-rules=MAP *.test 127.0.0.1",
      `--ignore-certificate-errors-spki-list=${pin.digest("base64")}`,
    ],
  });
}

/** The stock browser, over WebDriver BiDi. Cookie behaviour 5 is its default, which Playwright changes. */
function launchFirefox(folder, blocksAllCookies) {
  return firefox.launchPersistentContext(folder, {
    ...options("firefox-esr"),
    channel: "moz-firefox",
    ignoreHTTPSErrors: true,
    env: { ...process.env, HOME: folder },
    firefoxUserPrefs: {
      "network.dns.forceResolve": "127.0.0.1",
      "network.cookie.cookieBehavior": blocksAllCookies ? 2 : 5,
    },
  });
}

/** Waits for app.js's page, with its script and image, in a page or frame. */
export async function showsApp(view) {
  await view.locator("body[data-script=ran][data-image=loaded]").waitFor();
}

/** Saves the page in light and dark, if POSTERN_TEST_SCREENSHOTS names a folder. */
export async function screenshot(page, name) {
  const folder = process.env.POSTERN_TEST_SCREENSHOTS;
  for (const colorScheme of folder ? ["dark", "light"] : []) {
    await page.emulateMedia({ colorScheme });
    await page.screenshot({ path: join(folder, `${name}-${colorScheme}.png`) });
  }
}
