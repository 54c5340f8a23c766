"""The server, run on loopback with this machine's Python and Node."""

import http.client
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "postern_interpreter"
TIMEOUT = 60


class Run:
    def __init__(self, events):
        self.events = events
        self.stdout, self.stderr = (
            "".join(event["text"] for event in self.of(kind)) for kind in ("stdout", "stderr")
        )
        self.results = self.of("result")
        self.error = next(iter(self.of("error")), None)
        self.text = next((r["text"] for r in self.results if r["is_main_result"]), None)

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]


class Stream:
    def __init__(self, connection):
        self.connection = connection
        self.response = connection.getresponse()
        assert self.response.status == 200, self.response.read()

    def __iter__(self):
        return (json.loads(line, parse_constant=pytest.fail) for line in self.response)

    def wait_for_output(self):
        return next(event["text"] for event in self if event["type"] == "stdout")

    def finish(self):
        run = Run(list(self))
        self.hang_up()
        assert run.events[-1] == {"type": "end_of_execution"}
        return run

    def hang_up(self):
        self.connection.close()


class Server:
    def __init__(self, home):
        self.home = home
        self.set_variables(POSTERN_SANDBOX="first")
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-B", PACKAGE, "--port", "0", "--environment", home / "env"],
            env={"HOME": str(home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
            | {"PYTHONPATH": str(home / "packages")},
            stdout=subprocess.PIPE,
        )
        self.port = int(self.process.stdout.readline().split()[-1])

    def kill(self):
        self.process.kill()
        self.process.wait()

    def set_variables(self, **variables):
        (self.home / "env").write_text(json.dumps(variables))

    def connect(self, **options):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT, **options)

    def call(self, method, path, body=None):
        connection = self.connect()
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body)
        response = connection.getresponse()
        answer = response.status, json.loads(response.read())
        connection.close()
        return answer

    def start(self, code, **fields):
        connection = self.connect()
        connection.request("POST", "/execute", json.dumps({"code": code} | fields))
        return Stream(connection)

    def context(self, **fields):
        status, context = self.call("POST", "/contexts", fields)
        assert status == 200, context
        return Context(self, context["id"])


class Context:
    def __init__(self, server, id):
        self.server, self.id = server, id

    def start(self, code, **fields):
        return self.server.start(code, context_id=self.id, **fields)

    def attempt(self, code, **fields):
        return self.start(code, **fields).finish()

    def __call__(self, code, **fields):
        run = self.attempt(code, **fields)
        assert run.error is None, run.error
        return run

    def interrupt(self, code):
        """Hangs up once the code has printed something."""
        stream = self.start(code)
        stream.wait_for_output()
        stream.hang_up()


@pytest.fixture(scope="session")
def running(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("home"))
    yield server
    server.kill()


@pytest.fixture
def own_server(tmp_path):
    server = Server(tmp_path)
    yield server
    server.kill()


@pytest.fixture
def server(running):
    running.set_variables(POSTERN_SANDBOX="first")
    before = running.call("GET", "/contexts")[1]
    yield running
    for context in running.call("GET", "/contexts")[1]:
        if context not in before:
            running.call("DELETE", f"/contexts/{context['id']}")


@pytest.fixture
def python(server):
    return server.context()


@pytest.fixture
def bash(server):
    return server.context(language="bash")


@pytest.fixture
def node(server):
    return server.context(language="javascript")
