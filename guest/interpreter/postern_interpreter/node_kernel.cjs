// A JavaScript kernel. Cells run in V8's REPL mode, which allows top-level `await` and a second
// `const` of one name.
"use strict";

const fs = require("node:fs");
const inspector = require("node:inspector");
const { createRequire } = require("node:module");
const net = require("node:net");
const path = require("node:path");
const readline = require("node:readline");
const util = require("node:util");
const vm = require("node:vm");

/**
 * @typedef {object} Command
 * @property {number} cell
 * @property {string} code
 * @property {Record<string, string | null>} changes To the sandbox's variables; null unsets.
 * @property {Record<string, string>} variables For this cell alone.
 */

const MAX_RESULT = 4 << 20;
const [commands, events] = process.argv.splice(2).map(Number);
const origin = path.join(process.cwd(), "cell.js");
const session = new inspector.Session();
/** The global object, through which this file and the cells hand each other values. */
const bridge = /** @type {Record<string, unknown>} */ (/** @type {unknown} */ (globalThis));

/** Ends the wait for the current cell. */
let abandon = () => {};

/** @param {object} event */
function send(event) {
  fs.writeFileSync(events, `\n${JSON.stringify(event)}\n`);
}

/** @param {Record<string, string | null | undefined>} variables */
function setVariables(variables) {
  for (const [name, value] of Object.entries(variables)) {
    if (typeof value === "string") process.env[name] = value;
    else delete process.env[name];
  }
}

/**
 * V8 allows neither form of `import` here, so both become calls.
 * @param {string} code
 * @returns {string}
 */
function withoutImports(code) {
  if (!/\bimport\b/.test(code)) return code;
  /** @type {any[]} */
  const tokens = [];
  /** @type {any[]} */
  let statements;
  try {
    const parser = "internal/deps/acorn/acorn/dist/acorn";
    const options = { ecmaVersion: "latest", allowImportExportEverywhere: true, onToken: tokens };
    statements = require(parser).parse(code, { ...options, allowAwaitOutsideFunction: true }).body;
  } catch {
    return code; // V8 says what is wrong with it.
  }
  const calls = tokens
    .filter((token, at) => token.type.keyword === "import" && tokens[at + 1].type.label === "(")
    .map(({ start, end }) => ({ start, end, text: "__import" }));
  const declarations = statements
    .filter((node) => node.type === "ImportDeclaration")
    .map((node) => ({ start: node.start, end: node.end, text: asDeclarations(node, code) }));
  return [...calls, ...declarations]
    .sort((a, b) => b.start - a.start)
    .reduce((rest, { start, end, text }) => rest.slice(0, start) + text + rest.slice(end), code);
}

/**
 * @param {any} node An ESTree ImportDeclaration.
 * @param {string} code
 * @returns {string}
 */
function asDeclarations(node, code) {
  const attributes = /\{.*\}/s.exec(code.slice(node.source.end, node.end))?.[0] ?? "{}";
  const module = `(await __import(${node.source.raw}, { with: ${attributes} }))`;
  const declare = (/** @type {any} */ { type, local, imported }) => {
    const name = JSON.stringify(imported?.name ?? imported?.value ?? "default");
    const part = type === "ImportNamespaceSpecifier" ? "" : `[${name}]`;
    return `const ${local.name} = ${module}${part};`;
  };
  const lines = code.slice(node.start, node.end).replace(/[^\n]/g, "");
  return (node.specifiers.map(declare).join(" ") || `void ${module};`) + lines;
}

/**
 * The value itself, for the inspector's description of it.
 * @param {inspector.Runtime.RemoteObject} remote
 * @returns {unknown}
 */
function valueOf({ objectId, value, unserializableValue }) {
  if (unserializableValue) return vm.runInThisContext(unserializableValue);
  if (!objectId) return value;
  const functionDeclaration = "function (value) { globalThis.__value = value; }";
  const call = { objectId, functionDeclaration, arguments: [{ objectId }] };
  session.post("Runtime.callFunctionOn", call);
  const found = bridge.__value;
  delete bridge.__value;
  return found;
}

/**
 * @param {Command} command
 * @returns {Promise<unknown>}
 */
function evaluate({ cell, code }) {
  return new Promise((resolve, reject) => {
    const expression = `${withoutImports(code)}\n//# sourceURL=cell-${cell}`;
    /** @type {inspector.Runtime.EvaluateParameterType & { replMode: boolean }} */
    const request = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
    abandon = () => reject(new Error("the cell was interrupted"));
    bridge.__run = () => {
      send({ type: "started", cell });
      session.post("Runtime.evaluate", request, (failure, reply) => {
        if (failure) reject(failure);
        else if (reply.exceptionDetails) reject(valueOf(reply.result));
        else resolve(valueOf(reply.result));
      });
    };
    // A busy loop never reaches the handler of SIGINT; this stops it.
    vm.runInThisContext("__run()", { breakOnSigint: true });
  });
}

/** @param {unknown} value */
function sendResult(value) {
  const text = typeof value === "string" ? value : util.inspect(value, { depth: 4 });
  const isData = Array.isArray(value) || Object.getPrototypeOf(value ?? 0) === Object.prototype;
  let json;
  try {
    const encoded = isData ? JSON.stringify(value) : "";
    if (encoded.length <= MAX_RESULT) json = JSON.parse(encoded);
  } catch {
    // It has no JSON form.
  }
  send({ type: "result", is_main_result: true, text: text.slice(0, MAX_RESULT), json });
}

/** @param {unknown} error */
function sendError(error) {
  const thrown =
    error instanceof Error ? error : { name: "Error", message: util.format(error), stack: "" };
  const [name, value] = [String(thrown.name), String(thrown.message)];
  const lines = String(thrown.stack || `${name}: ${value}`).split("\n");
  const ours = lines.findIndex((line) => /^\s+at .*(node:inspector|node_kernel\.cjs)/.test(line));
  const traceback = lines.slice(0, ours < 0 ? undefined : ours).join("\n");
  send({ type: "error", name, value, traceback });
}

/** @param {Command} command */
async function run(command) {
  setVariables(command.changes);
  const before = Object.keys(command.variables).map((name) => [name, process.env[name]]);
  setVariables(command.variables);
  try {
    const value = await evaluate(command);
    if (value !== undefined) sendResult(value);
  } catch (error) {
    sendError(error);
  }
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  setVariables(Object.fromEntries(before));
  for (const output of [process.stdout, process.stderr]) {
    await new Promise((flushed) => output.write("", flushed));
  }
  send({ type: "done", cell: command.cell });
}

async function main() {
  // What cells fork must not inherit this process's flags.
  process.execArgv = [];
  session.connect();
  bridge.require = createRequire(origin);
  bridge.__import = vm.runInThisContext("(name, options) => import(name, options)", {
    filename: origin,
    importModuleDynamically: vm.constants.USE_MAIN_CONTEXT_DEFAULT_LOADER,
  });
  process.on("SIGINT", () => abandon());
  // A stray callback or promise must not cost the context its variables.
  process.on("uncaughtException", (error) => console.error("Uncaught", error));
  const input = new net.Socket({ fd: commands, readable: true, writable: false });
  const lines = readline.createInterface({ input })[Symbol.asyncIterator]();
  send({ type: "ready" });
  for await (const line of lines) await run(JSON.parse(line));
  process.exit();
}

void main();
