// Charts, ports, the terminal and versions, with a VM.

import assert from "node:assert/strict";
import { once } from "node:events";
import { ADMIN_KEY, api, button, confirm, expectSoundPage, MARKUP, ORIGIN, postern, screenshot, see, signIn, story, until, visit } from "./support.js";

/** The kernel keeps 15 bytes of a process's name. */
const PROCESS_NAME = "<img src=x><b>!";
const SERVER = `
import socket
open("/proc/self/comm", "w").write("${PROCESS_NAME}")
server = socket.create_server(("0.0.0.0", 8000))
while True:
    with server.accept()[0] as client:
        if client.recv(65536):
            client.sendall(b"HTTP/1.0 200 OK\\r\\nContent-Type: text/plain\\r\\n\\r\\nhello from the guest")
`;

const inGuest = (sandbox, script) => postern("exec", sandbox, "--", "sh", "-c", script);
const phaseOf = async (sandbox) => (await api("GET", `/sandboxes/${sandbox}`)).phase;
const isAlive = async (pid) => (await inGuest("web", `test -d /proc/${pid} && echo yes || echo no`)) === "yes";
const tab = (name) => page.getByRole("navigation", { name: "Sandbox", exact: true }).getByRole("link", { name }).click();
const screen = () => page.locator(".xterm-rows");
let page;

/** Types a command, and resolves to what it prints between `[[` and `]]`. */
async function answerTo(command) {
  const label = `answer${Math.random().toString(36).slice(2, 6)}`;
  await page.keyboard.insertText(`printf '%s[[%s]]\\n' ${label} "$(${command})"`);
  await page.keyboard.press("Enter");
  const pattern = new RegExp(`${label}\\[\\[(.*?)]]`);
  await see(screen(), pattern);
  return (await screen().textContent()).match(pattern)[1];
}

async function openShell(verb = "Open terminal") {
  await button(page, verb).click();
  await see(page, "Connected");
  return answerTo("echo $$");
}

/** Resolves to the socket once its shell has started, or to null if it is refused. */
async function openSocket(key) {
  const socket = new WebSocket(`${ORIGIN.replace("http", "ws")}/sandboxes/web/terminal`, ["postern", `key.${key}`]);
  const news = [];
  socket.addEventListener("message", ({ data }) => typeof data === "string" && news.push(JSON.parse(data)));
  await until("the socket starts or fails", () => news.length > 0 || socket.readyState === WebSocket.CLOSED);
  return news.length > 0 ? { socket, news, pid: news[0].started.pid } : null;
}

await story({
  async "a guest's process names and a caller's metadata are text"() {
    page = await signIn();
    await postern("create", "--name", "web", "--policy", "none", "--label", `note=${MARKUP}`, "--label", "<b>key</b>=a\u202eb");
    await see(page, `note=${MARKUP}`);
    await see(page, "<b>key</b>=a\\u{202e}b");
    await expectSoundPage(page);
    await postern("exec", "web", "-d", "--", "python3", "-c", SERVER);
    await page.getByRole("link", { name: "web" }).click();
    await see(page.getByRole("region", { name: "Ports" }), PROCESS_NAME);
    await see(page.getByRole("region", { name: "Details" }), `note=${MARKUP}`);
    await expectSoundPage(page);
  },

  async "the charts have samples, and a private port opens"() {
    await page.getByRole("img", { name: /^CPU: last \d+%/ }).waitFor();
    await page.getByRole("img", { name: /^Memory: last \d+ MiB/ }).waitFor();
    const [preview] = await Promise.all([page.context().waitForEvent("page"), button(page, "Open port 8000").click()]);
    await see(preview, "hello from the guest");
    assert.equal(await preview.evaluate(() => opener), null);
    await preview.close();
    await button(page, "Make a link to port 8000").click();
    await button(page, "Make link").click();
    assert.match(await page.getByRole("textbox", { name: "Link" }).inputValue(), /^http:\/\/8000-\w+\.localhost:7070\/./);
    await page.keyboard.press("Escape");
  },

  async "the terminal runs commands, follows its size, survives a flood and can be left"() {
    await tab("Terminal");
    const pid = await openShell();
    assert.equal(await answerTo("echo $((6 * 7)) é $USER"), "42 é user");
    const size = async () => (await inGuest("web", `stty size < /proc/${pid}/fd/0`)).split(" ").map(Number);
    const [rows, columns] = await size();
    await page.setViewportSize({ width: 1000, height: 700 });
    await until("the guest sees a new size", async () => (await size())[1] < columns);
    const shownRows = await screen().locator("> div").count();
    assert.ok(shownRows < rows);
    assert.equal((await size())[0], shownRows);

    await page.keyboard.type("head -c 400000 /dev/zero | tr '\\0' x; yes flood\n");
    await see(screen(), /^flood\s*$/);
    await page.keyboard.press("Control+C");
    assert.equal(await answerTo("echo '<b>calm</b>'"), "<b>calm</b>");
    await expectSoundPage(page);

    await tab("Network");
    await tab("Terminal");
    await page.locator(".xterm").click();
    assert.equal(await answerTo("echo $$"), pid);
    await page.keyboard.press("Shift+Tab");
    await page.keyboard.press("Enter");
    await button(page, "Open terminal").waitFor();
    await until("the shell has ended", async () => !(await isAlive(pid)));

    await openShell();
    await page.keyboard.type("exit 3\n");
    await see(page, "The shell exited with code 3.");
  },

  async "the terminal's route needs the exec scope, and ends with its key"() {
    const [reader, runner] = [await api("POST", "/keys", { scopes: ["read"] }), await api("POST", "/keys", { scopes: ["exec"] })];
    assert.equal(await openSocket("wrong"), null);
    assert.equal(await openSocket(reader.key), null);

    const revoked = await openSocket(runner.key);
    revoked.socket.send(Buffer.from("trap '' HUP; touch /tmp/deaf\n"));
    await inGuest("web", "until test -e /tmp/deaf; do sleep 0.1; done");
    await Promise.all([once(revoked.socket, "close"), api("DELETE", `/keys/${runner.id}`)]);
    assert.match(revoked.news[1].error, /revoked/);
    await until("even a shell that ignores SIGHUP has ended", async () => !(await isAlive(revoked.pid)));

    const confused = await openSocket(ADMIN_KEY);
    confused.socket.send("ls\n");
    await once(confused.socket, "close");
    assert.match(confused.news[1].error, /keys go in binary/);
  },

  async "a version is forked and rolled back to, and the tree branches"() {
    await tab("Versions");
    await see(page, "No versions yet");
    await inGuest("web", "echo first > state");
    await button(page, "Snapshot").click();
    await confirm(page, "Take snapshot");
    const [{ id: first }] = await api("GET", "/sandboxes/web/versions");
    await inGuest("web", "echo second > state");

    await button(page, `Fork from ${first}`).click();
    await page.getByRole("textbox", { name: "Name" }).fill("child");
    await confirm(page, "Fork");
    await page.getByRole("heading", { name: "child" }).waitFor();
    assert.deepEqual([await inGuest("child", "cat state"), await inGuest("web", "cat state")], ["first", "second"]);
    await button(page, "Kill").click();
    await confirm(page, "Kill");
    await see(page, "1 sandbox, 1 running");

    await visit(page, "sandboxes/web/versions");
    await button(page, `Roll back to ${first}`).click();
    await confirm(page, "Roll back");
    assert.equal(await inGuest("web", "cat state"), "first");
    const dots = page.getByRole("list", { name: "Version tree" }).locator(".dot");
    await until("the abandoned state is listed", async () => (await dots.count()) === 3);
    const [now, abandoned, origin] = await dots.evaluateAll((all) => all.map((dot) => dot.style.left));
    assert.ok(now === origin && abandoned !== origin);
    await see(page.locator(`[data-version="${first}"]`), "current");
    await page.setViewportSize({ width: 360, height: 700 });
    await expectSoundPage(page);
    await page.setViewportSize({ width: 1280, height: 800 });
  },

  async "a freeze closes the terminal, looking wakes nothing, and no shell is left after the wake"() {
    await tab("Terminal");
    const pid = await openShell();
    await button(page, "Freeze web").click();
    await see(page, "the sandbox was frozen");
    await button(page, "Wake web").waitFor();
    const sights = { Overview: "Not known while it is frozen", Network: "No traffic yet", Policy: "Valid, with", Versions: "Frozen", Terminal: "New shell" };
    for (const [name, text] of Object.entries(sights)) {
      await tab(name);
      await see(page, text);
    }
    assert.equal(await phaseOf("web"), "frozen");
    await button(page, "Wake web").click();
    await button(page, "Freeze web").waitFor();
    await until("the old shell has ended", async () => !(await isAlive(pid)));
  },

  async "looking keeps nothing awake"() {
    // Longer than any of the page's polls is apart.
    const [{ sandboxID }] = await api("POST", "/sandboxes/web/forks", { sandbox: { idleTimeout: 7 } });
    await visit(page, `sandboxes/${sandboxID}`);
    await button(page, `Wake ${sandboxID}`).waitFor();
    assert.equal(await phaseOf(sandboxID), "frozen");
  },

  async "every coming deletion is shown, announced and lifted"() {
    const settings = { name: "doomed", timeout: 47 * 3600 + 1800, pausedRetentionSeconds: 86400, network: { allowPublicTraffic: true } };
    await api("POST", "/sandboxes/web/forks", { sandbox: settings });
    await visit(page, "sandboxes/doomed");
    await see(page, "Deleted in 1 d 23 h, at");
    await button(page, "Fork").click();
    await see(page.getByRole("dialog"), "Each is then deleted at it");
    await page.getByRole("textbox", { name: "Name" }).fill("spared");
    await confirm(page, "Fork");
    const spared = await api("GET", "/sandboxes/spared");
    assert.deepEqual([spared.deadline, spared.public], [null, false]);
    await api("DELETE", "/sandboxes/spared");

    await postern("exec", "doomed", "-d", "--", "sleep", "600");
    await postern("snapshot", "doomed", "--name", "keepsake");
    await api("POST", "/sandboxes/doomed/pause", {});
    await visit(page, "sandboxes");
    await see(page.getByRole("row").filter({ hasText: "doomed" }), "deleted in 23 h 59 min");
    await visit(page, "sandboxes/doomed");
    await see(page, "paused");
    await screenshot(page, "paused");
    await button(page, "Lift: When paused").click();
    await until("it is kept", async () => (await api("GET", "/sandboxes/doomed")).expiresAt === null);
    await button(page, "Wake doomed").click();
    await page.getByRole("checkbox", { name: "Lift the deadline" }).check();
    await confirm(page, "Wake");
    assert.equal((await api("GET", "/sandboxes/doomed")).onTimeout, null);

    await tab("Versions");
    await see(page, "Snapshot: keepsake");
    await tab("Jobs");
    await button(page, "List jobs").click();
    await button(page.getByRole("row").filter({ hasText: "sleep 600" }), /^Stop job/).click();
    await until("the job has ended", async () => (await api("GET", "/sandboxes/doomed/jobs")).at(-1).state === "killed");
    await button(page, "Kill").click();
    await see(page.getByRole("dialog"), "It belongs to default");
    await confirm(page, "Kill");
  },

  async "a sandbox is created, and a mistake shows in the form"() {
    await visit(page, "sandboxes");
    await button(page, "New sandbox").click();
    await page.getByRole("textbox", { name: "Name" }).fill(MARKUP);
    await button(page, "Create").click();
    await see(page.getByRole("dialog").getByRole("alert"), "cannot name a sandbox");
    await expectSoundPage(page);
    await page.getByRole("textbox", { name: "Name" }).fill("made");
    await page.getByRole("combobox", { name: "Policy" }).selectOption("none");
    await confirm(page, "Create");
    const made = await api("GET", "/sandboxes/made");
    assert.deepEqual([made.policy, made.public, made.deadline], ["none", false, null]);
    await page.getByRole("link", { name: "Usage" }).click();
    await see(page.getByRole("list", { name: "Caps" }).getByRole("listitem").filter({ hasText: "Sandboxes" }), /^3$/);
  },
});
