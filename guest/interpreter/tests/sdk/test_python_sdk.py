"""Every method that e2b-code-interpreter adds, against the gateway that the environment names."""

import asyncio
import base64
import inspect
import json

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox

METHODS = {
    "run_code",
    "create_code_context",
    "list_code_contexts",
    "restart_code_context",
    "remove_code_context",
}


class Awaited:
    """Waits for each call, so that one test serves both clients."""

    def __init__(self, target, loop):
        self.target, self.loop = target, loop

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            result = getattr(self.target, name)(*arguments, **keywords)
            return self.loop.run_until_complete(result) if inspect.isawaitable(result) else result

        return call


@pytest.fixture(scope="module", params=[Sandbox, AsyncSandbox])
def sandbox(request):
    loop = asyncio.new_event_loop()
    # The SDK sends the traffic token only for a private sandbox, so one client gets each kind.
    network = {"allow_public_traffic": request.param is Sandbox}
    made = Awaited(request.param, loop).create(envs={"A": "sandbox"}, network=network, timeout=900)
    sandbox = Awaited(made, loop)
    yield sandbox
    sandbox.kill()
    loop.close()


@pytest.mark.parametrize("client", [Sandbox, AsyncSandbox])
def test_no_method_is_left_out(client):
    own = {name for name, value in vars(client).items() if inspect.isfunction(value)}
    assert {name for name in own if not name.startswith("_")} == METHODS


def test_output_results_and_errors_reach_their_callbacks(sandbox):
    out, err, results, errors = [], [], [], []
    execution = sandbox.run_code(
        "import sys\nprint('out')\nprint('err', file=sys.stderr)\ndisplay({'a': 1})\n1 / 0",
        on_stdout=out.append,
        on_stderr=err.append,
        on_result=results.append,
        on_error=errors.append,
    )
    assert execution.logs.stdout == [message.line for message in out] == ["out\n"]
    assert execution.logs.stderr == [message.line for message in err] == ["err\n"]
    assert execution.results == results and results[0].json == {"a": 1}
    assert [execution.error] == errors and errors[0].name == "ZeroDivisionError"
    assert sandbox.run_code("").execution_count == execution.execution_count + 1


def test_variables(sandbox):
    read = "import os; os.environ['A']"
    assert sandbox.run_code(read, envs={"A": "cell"}).text == "cell"
    assert sandbox.run_code(read).text == "sandbox"


def test_a_table_and_its_chart(sandbox):
    execution = sandbox.run_code("""
import pandas
table = pandas.DataFrame({"y": [3, 4]})
table.plot(title="Growth")
table""")
    table, figure = execution.results
    assert table.is_main_result and table.formats() == ["text", "html", "data"]
    assert table.data == {"y": [3, 4]}
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert (figure.chart.title, figure.chart.elements[0].points) == ("Growth", [(0, 3), (1, 4)])
    assert json.loads(execution.to_json())["results"][1]["chart"]["type"] == "line"


def test_a_timeout_interrupts_and_a_pause_keeps_the_variables(sandbox):
    sandbox.run_code("import time; kept = 1")
    with pytest.raises(TimeoutException):
        sandbox.run_code("time.sleep(600)", timeout=1)
    sandbox.pause()
    sandbox.connect()
    assert sandbox.run_code("kept", timeout=120).text == "1"


def test_languages(sandbox):
    assert sandbox.run_code("echo $A", language="bash").logs.stdout == ["sandbox\n"]
    for language in ("typescript", "r", "java"):
        with pytest.raises(SandboxException, match=f"'{language}' is not supported"):
            sandbox.run_code("1", language=language)


def test_contexts(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    assert (context.language, context.cwd) == ("python", "/tmp")
    assert [one.cwd for one in sandbox.list_code_contexts() if one.id == context.id] == ["/tmp"]
    assert sandbox.run_code("import os; own = os.getcwd(); own", context=context).text == "/tmp"
    assert sandbox.run_code("own").error.name == "NameError"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("own", context=context).error.name == "NameError"
    sandbox.remove_code_context(context.id)
    with pytest.raises(NotFoundException):
        sandbox.run_code("1", context=context)
