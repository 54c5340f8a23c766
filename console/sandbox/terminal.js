// A shell in the sandbox: xterm.js, joined to the gateway by a WebSocket.

import { openSocket, path } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { lacks } from "../lib/key.js";
import { within } from "../lib/live.js";
import { isGuard } from "../lib/types.js";
import { button, card, choice, empty } from "../ui/widgets.js";

/** @typedef {import("../vendor/xterm.mjs").Terminal} Terminal */

/** How much output may be on its way to the screen. A flood then cannot bury Ctrl-C. */
const WINDOW_BYTES = 256 * 1024;
const MAX_MESSAGE = 32 * 1024;
const THEME = {
  background: "#0f1218",
  foreground: "#dde2ec",
  cursor: "#9aa6ff",
  selectionBackground: "#39426b",
  blue: "#7aa2f7",
  brightBlue: "#9db9ff",
  green: "#6fcf8e",
  brightGreen: "#8be0a6",
  red: "#f27d7d",
  brightRed: "#ff9c9c",
};

/**
 * @param {import("../pages/sandbox.js").Watched} watched
 * @param {AbortSignal} signal
 * @param {HTMLElement} tab Marked while a shell is open.
 */
export function terminalPanel(watched, signal, tab) {
  const element = h("div");
  let shell = within(signal);

  function invite() {
    const unavailable = isGuard(watched.current) ? "A guarded command has no VM to open a shell in." : lacks("exec");
    const lead = unavailable ?? "An open terminal wakes the sandbox and keeps it awake. Its shell ends when you close it or leave this sandbox.";
    const start = button("Open terminal", open, { icon: "terminal", kind: "primary", unavailable });
    fill(element, h("div", { class: "card" }, empty("terminal", "Terminal", h("p", {}, lead), start)));
    return start;
  }

  async function open() {
    const [{ Terminal }, { FitAddon }] = await Promise.all([import("../vendor/xterm.mjs"), import("../vendor/addon-fit.mjs")]);
    shell.abort();
    shell = within(signal);
    if (signal.aborted) return;
    const fontFamily = getComputedStyle(element).getPropertyValue("--mono");
    const terminal = new Terminal({ fontFamily, fontSize: 13, lineHeight: 1.15, scrollback: 5000, theme: THEME });
    const fit = new FitAddon();
    const screen = h("div");
    const status = h("span", { role: "status", class: "muted" }, "Connecting…");
    const again = h("span", { class: "slot" });
    const close = button("Close", () => (shell.abort(), invite().focus()), { icon: "cross", kind: "small" });
    const reader = h("input", { type: "checkbox", onchange: () => (terminal.options.screenReaderMode = reader.checked) });
    const wayOut = h("span", {}, h("kbd", {}, "Shift"), " + ", h("kbd", {}, "Tab"), " moves the focus out of the terminal.");
    const foot = h("div", { class: "footnote spread" }, wayOut, choice(reader, "Screen reader mode"));
    fill(element, card("Terminal", [status, again, close], h("div", { class: "screen" }, screen), foot));

    terminal.loadAddon(fit);
    terminal.open(screen);
    terminal.attachCustomKeyEventHandler((event) => !(event.key === "Tab" && event.shiftKey));
    const resizes = new ResizeObserver(() => screen.offsetParent && fit.fit());
    resizes.observe(screen);
    fit.fit();
    terminal.focus();

    const socket = connect(terminal, watched.current.sandboxID, {
      started() {
        fill(status, "Connected");
        tab.classList.add("lit");
        watched.refresh();
      },
      ended(reason) {
        fill(status, reason);
        fill(again, button("New shell", open, { icon: "terminal", kind: "small primary" }));
        tab.classList.remove("lit");
      },
    });
    shell.signal.addEventListener("abort", () => {
      socket.close();
      resizes.disconnect();
      terminal.dispose();
    });
  }

  invite();
  return element;
}

/**
 * @param {Terminal} terminal
 * @param {string} id
 * @param {{started: () => void, ended: (reason: string) => void}} on
 */
function connect(terminal, id, on) {
  const socket = openSocket(path`sandboxes/${id}/terminal?cols=${terminal.cols}&rows=${terminal.rows}&window=${WINDOW_BYTES}`);
  socket.binaryType = "arraybuffer";
  /** What was typed before the socket opened. @type {(string | Uint8Array)[]} */
  const early = [];
  /** @param {string | Uint8Array} message */
  const send = (message) => {
    if (socket.readyState === WebSocket.CONNECTING) early.push(message);
    else if (socket.readyState === WebSocket.OPEN) socket.send(message);
  };
  /** @param {Uint8Array} input */
  const type = (input) => {
    for (let at = 0; at < input.length; at += MAX_MESSAGE) send(input.subarray(at, at + MAX_MESSAGE));
  };
  let isOver = false;
  /** @param {string} reason */
  const end = (reason) => {
    if (!isOver) on.ended(reason);
    isOver = true;
  };

  terminal.onData((text) => type(new TextEncoder().encode(text)));
  terminal.onBinary((text) => type(Uint8Array.from(text, (byte) => byte.charCodeAt(0))));
  terminal.onResize(({ cols, rows }) => send(JSON.stringify({ resize: { cols, rows } })));
  socket.addEventListener("open", () => early.splice(0).forEach(send));
  socket.addEventListener("close", () => end("The connection to the gateway was lost."));
  socket.addEventListener("message", ({ data }) => {
    if (typeof data !== "string") {
      return terminal.write(new Uint8Array(data), () => send(JSON.stringify({ shown: data.byteLength })));
    }
    const news = JSON.parse(data);
    if ("started" in news) on.started();
    else end("exit" in news ? `The shell exited with code ${news.exit}.` : news.error);
  });
  return {
    close() {
      end("Closed");
      socket.close();
    },
  };
}
