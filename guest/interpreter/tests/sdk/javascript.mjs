// Every method that @e2b/code-interpreter adds, against the gateway that the environment names.
import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { after, test } from "node:test";

const require = createRequire(new URL("../../../../tests/package.json", import.meta.url));
const { Sandbox, NotFoundError, TimeoutError } = require("@e2b/code-interpreter");

const sandbox = await Sandbox.create({ envs: { A: "sandbox" }, timeoutMs: 900_000 });
after(() => sandbox.kill());

test("no method is left out", () => {
  const internal = ["constructor", "jupyterUrl", "handleRequestError"];
  const own = Object.getOwnPropertyNames(Sandbox.prototype).filter((n) => !internal.includes(n));
  assert.deepEqual(own.sort(), [
    "createCodeContext",
    "listCodeContexts",
    "removeCodeContext",
    "restartCodeContext",
    "runCode",
  ]);
});

test("output, results and errors reach their callbacks", async () => {
  const seen = {};
  const code = `
import os, sys, matplotlib.pyplot as plt
print(os.environ["A"], os.environ["B"])
print("err", file=sys.stderr)
plt.pie([1, 3], labels=["a", "b"]); plt.show()
raise ValueError("no")`;
  const execution = await sandbox.runCode(code, {
    envs: { B: "cell" },
    onStdout: ({ line }) => (seen.stdout = line),
    onStderr: ({ line }) => (seen.stderr = line),
    onResult: ({ chart }) => (seen.angles = chart.elements.map(({ angle }) => angle)),
    onError: ({ value }) => (seen.error = value),
  });
  const printed = { stdout: "sandbox cell\n", stderr: "err\n" };
  assert.deepEqual(seen, { ...printed, angles: [90, 270], error: "no" });
  assert.match(execution.results[0].png, /^iVBOR/);
  assert.equal(execution.executionCount, 1);
});

test("a timeout interrupts the code", async () => {
  await assert.rejects(sandbox.runCode("while True: pass", { timeoutMs: 1000 }), TimeoutError);
  assert.deepEqual((await sandbox.runCode("[os.sep, float('nan')]")).results[0].json, ["/", null]);
  await assert.rejects(sandbox.runCode("1", { language: "r" }), /'r' is not supported/);
});

test("contexts", async () => {
  const context = await sandbox.createCodeContext({ language: "javascript", cwd: "/tmp" });
  assert.deepEqual((await sandbox.listCodeContexts()).at(-1), context);
  const code = "import { cwd } from 'node:process'; const own = await cwd(); own + process.env.A";
  assert.equal((await sandbox.runCode(code, { context })).text, "/tmpsandbox");
  await sandbox.restartCodeContext(context);
  assert.equal((await sandbox.runCode("own", { context })).error.name, "ReferenceError");
  await sandbox.removeCodeContext(context.id);
  await assert.rejects(sandbox.runCode("1", { context }), NotFoundError);
});
