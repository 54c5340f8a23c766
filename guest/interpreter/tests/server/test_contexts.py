import os
import select
import signal

import pytest


def test_contexts_are_separate_listed_restarted_and_removed(server, python):
    (server.home / "work").mkdir()
    other, folder = server.context(cwd="work"), str(server.home / "work")
    described = {"id": other.id, "language": "python", "cwd": folder}
    assert described in server.call("GET", "/contexts")[1]
    python("x = 1")
    assert other.attempt("x").error["name"] == "NameError"
    assert other("import os; x = 2; os.getcwd()").text == folder

    assert server.call("POST", f"/contexts/{other.id}/restart")[0] == 200
    assert other.attempt("x").error["name"] == "NameError"
    assert python("x").text == "1"
    assert python.attempt("x", restart=True).error["name"] == "NameError"

    assert server.call("DELETE", f"/contexts/{other.id}")[0] == 200
    assert described not in server.call("GET", "/contexts")[1]
    assert server.call("POST", "/execute", {"code": "", "context_id": other.id})[0] == 404


def test_a_default_context_comes_back(server):
    server.start("x=1", language="bash").finish()
    assert server.start("echo $x", language="sh").finish().stdout == "1\n"
    [context] = [c for c in server.call("GET", "/contexts")[1] if c["language"] == "bash"]
    server.call("DELETE", f"/contexts/{context['id']}")
    assert server.start("echo $x", language="bash").finish().stdout == "\n"


def test_cells_run_in_order_and_one_that_was_given_up_never_runs(server, python):
    os.mkfifo(server.home / "gate")
    first = python.start("order = [1]; print('running'); open('gate').read();")
    first.wait_for_output()
    python.start("order.append('given up')").hang_up()
    second = python.start("order.append(2)")
    assert server.context()("'meanwhile'").text == "meanwhile"
    (server.home / "gate").write_text("")
    assert first.finish().error is second.finish().error is None
    assert python("order").text == "[1, 2]"


def test_a_restart_frees_a_context_that_ignores_interrupts(server, python):
    python.interrupt(
        "import signal, time; signal.signal(2, signal.SIG_IGN); print(); time.sleep(600)"
    )
    waiting = python.start("'free'")
    assert python.id in next(iter(waiting))["text"]
    server.call("POST", f"/contexts/{python.id}/restart")
    assert waiting.finish().text == "free"


def test_a_restart_ends_the_running_cell(server, python):
    running = python.start("import time; print(); time.sleep(600)")
    running.wait_for_output()
    server.call("POST", f"/contexts/{python.id}/restart")
    assert running.finish().error["name"] == "ContextRestarted"


def test_a_crash_names_its_signal(python):
    assert (
        "Segmentation fault" in python.attempt("import ctypes; ctypes.string_at(0)").error["value"]
    )


def test_a_death_between_cells_is_told(python):
    kernel = os.pidfd_open(int(python("import os; os.getpid()").text))
    signal.pidfd_send_signal(kernel, signal.SIGKILL)
    select.select([kernel], [], [], 60)
    os.close(kernel)
    assert "variables are gone" in str(python.attempt("1").events)
    assert python("2").text == "2"


def test_context_calls_start_no_process(server):
    def descendants(pid):
        tasks = (f"/proc/{pid}/task/{task}/children" for task in os.listdir(f"/proc/{pid}/task"))
        children = [child for path in tasks for child in read(path).split()]
        return {*children, *(one for child in children for one in descendants(child))}

    def read(path):
        try:
            with open(path) as file:
                return file.read()
        except OSError:
            return ""

    before = descendants(server.process.pid)
    for language in ("python", "javascript", "bash"):
        server.call("POST", f"/contexts/{server.context(language=language).id}/restart")
    assert before and descendants(server.process.pid) <= before


def test_the_number_of_contexts_is_bounded(server):
    statuses = [server.call("POST", "/contexts")[0] for _ in range(257)]
    assert (statuses[0], statuses[-1]) == (200, 409)


@pytest.mark.parametrize(
    ("path", "body", "status", "reason"),
    [
        ("/execute", "{", 400, "not valid JSON"),
        ("/execute", "[]", 400, "JSON object"),
        ("/execute", {}, 400, "code is missing"),
        ("/execute", {"code": 1}, 400, "code must be a string"),
        ("/execute", {"code": "", "language": "r"}, 400, "'r' is not supported"),
        ("/execute", {"code": "", "language": "js", "context_id": "a"}, 400, "not both"),
        ("/execute", {"code": "", "env_vars": {"A=": ""}}, 400, "cannot name a variable"),
        ("/execute", {"code": "", "env_vars": {"A": 1}}, 400, "must be text"),
        ("/execute", {"code": "", "language": "bash", "env_vars": {"A B": ""}}, 400, "in bash"),
        ("/contexts", {"language": "java"}, 400, "'java' is not supported"),
        ("/contexts", {"cwd": "/no\0where"}, 400, "not a folder"),
        ("/contexts", {"cwd": "x" * 20_000}, 413, "too large"),
        ("/contexts/none/restart", None, 404, "was not found"),
        ("/contexts/../execute", {"code": ""}, 404, "does not serve"),
    ],
)
def test_bad_requests_are_refused_with_the_reason(server, path, body, status, reason):
    answer = server.call("POST", path, body)
    assert answer[0] == status and reason in answer[1]["message"]


def test_a_body_may_be_chunked(server):
    assert server.call("POST", "/contexts", iter([b'{"language"', b':"bash"}']))[0] == 200


def test_only_the_peer_is_served(server):
    connection = server.connect(source_address=("127.0.0.2", 0))
    with pytest.raises(ConnectionError):
        connection.request("GET", "/health")
        connection.getresponse()
    connection.close()
