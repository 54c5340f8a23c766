import os
import select

import pytest

PRINT = {
    "python": "import os; print(os.getenv('A', '-'), os.getenv('B', '-'))",
    "javascript": "console.log(process.env.A ?? '-', process.env.B ?? '-')",
    "bash": 'sh -c \'printf "%s %s\\n" "${A--}" "${B--}"\'',
}
CRASH = {"python": "import os; os._exit(7)", "javascript": "process.exit(7)", "bash": "exit 7"}


@pytest.mark.parametrize("language", PRINT)
def test_variables_of_the_sandbox_and_of_one_cell(server, language):
    def seen(**own):
        return context(PRINT[language], env_vars=own).stdout

    context, odd = server.context(language=language), "it's $(x) \\ é!\n\t"
    server.set_variables(A=odd)
    assert seen() == f"{odd} -\n"
    assert seen(A="own", B=odd) == f"own {odd}\n"
    assert seen() == f"{odd} -\n"
    server.set_variables(B="later")
    assert seen() == "- later\n"


@pytest.mark.parametrize("language", CRASH)
def test_a_dead_kernel_is_reported_and_replaced(server, language):
    context = server.context(language=language)
    error = context.attempt(CRASH[language]).error
    assert error["name"] == "KernelDied" and "exited with 7" in error["value"]
    assert context(PRINT[language]).stdout == "- -\n"


def test_bash_keeps_its_state(bash):
    bash("declare -a list=(a b); twice() { echo $1$1; }; cd /usr")
    run = bash("twice ${list[1]}!\ncat <<END\n$PWD\nEND\ncat; sleep 0 & wait; echo no >&2")
    assert (run.stdout, run.stderr) == ("b!b!\n/usr\n", "no\n")
    assert bash.attempt("(exit 3)").error["value"] == "exit status 3"
    assert "syntax error" in bash.attempt("if then 'open").stderr
    bash("set -x")
    assert "__postern" not in (traced := bash("twice c").stderr) and "echo cc" in traced


def test_bash_is_interrupted(bash):
    bash.interrupt("step=1; spin() { while :; do sleep 600; done; }; echo running; spin; step=2")
    assert bash("echo $step").stdout == "1\n"


def test_javascript_keeps_its_state(node):
    assert node("const a = 1; let b = 2").results == []
    assert node("const a = await Promise.resolve(40); a + b").text == "42"
    assert node("({ list: [a] })").results[0]["json"] == {"list": [40]}
    assert node("10n ** 20n").text == "100000000000000000000n"
    assert node("console.log('x'.repeat(1e6))").stdout == "x" * 1_000_000 + "\n"
    error = node.attempt("function f() { throw new RangeError('far') }\nf()").error
    assert (error["name"], error["value"]) == ("RangeError", "far")
    assert "at f (cell-6" in error["traceback"] and "node_kernel" not in error["traceback"]
    assert node.attempt("let = =").error["name"] == "SyntaxError"
    assert node.attempt("await Promise.reject('no')").error["value"] == "no"
    stray = "Promise.reject(new Error('stray')); await new Promise(r => setTimeout(r, 1)); a"
    assert "stray" in node(stray).stderr


def test_javascript_loads_modules(node, server):
    (server.home / "own.mjs").write_text("export default 1; export const two = 2")
    code = """
import one, { two as second } from "./own.mjs"
import * as os from "node:os"
const { sep } = await import("node:path");
[one, second, os.EOL, sep, require("node:path").sep, "import('x')"]"""
    assert node(code).results[0]["json"] == [1, 2, "\n", "/", "/", "import('x')"]


@pytest.mark.parametrize("waiting", ["for (;;);", "await new Promise(() => {})"])
def test_javascript_is_interrupted(node, waiting):
    node.interrupt(f"var step = 1; console.log('running'); {waiting}; step = 2")
    assert node("step").text == "1"


def test_bash_options_do_not_break_the_kernel(bash):
    assert bash("set -euo pipefail; echo on", env_vars={"A": "1"}).stdout == "on\n"
    assert bash("echo ${A-unset}", env_vars={"B": "1"}).stdout == "unset\n"
    assert bash.attempt("false; echo unreached").error["name"] == "KernelDied"
    assert bash("false; echo reached").stdout == "reached\n"


def test_bash_takes_a_long_script(bash):
    assert bash(f"wc -c <<END\n{'é' * 100_000}\nEND").stdout == "200001\n"


def test_busy_kernels_die_with_the_server(own_server):
    busy = {
        "python": "import os, time; print(os.getpid()); time.sleep(60)",
        "javascript": "console.log('%d', process.pid);"
        "for (const end = Date.now() + 60000; Date.now() < end; );",
        "bash": "echo $$; while ((SECONDS < 60)); do sleep 1; done",
    }
    streams = [own_server.start(code, language=language) for language, code in busy.items()]
    kernels = [os.pidfd_open(int(stream.wait_for_output())) for stream in streams]
    own_server.kill()
    assert all(select.select([kernel], [], [], 30)[0] for kernel in kernels)
