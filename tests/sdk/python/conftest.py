import os
import pathlib

import clients
import pytest

pytest.register_assert_rewrite("stage")

from stage import FOLDER, eventually, knock, unique  # noqa: E402


def pytest_collection_modifyitems(items):
    """The count of called methods comes after the calls."""
    items.sort(key=lambda item: item.path.name == "test_surface.py")


@pytest.fixture(scope="session")
def both_clients():
    return {"sync": clients.Sync(), "async": clients.Async()}


@pytest.fixture(
    scope="session", params=["sync", pytest.param("async", marks=pytest.mark.asynchronous)]
)
def client(request, both_clients):
    return both_clients[request.param]


@pytest.fixture(scope="session")
def sandbox(client):
    """Shared by the tests that leave its life and its network alone."""
    sandbox = client.Sandbox.create(timeout=3600, envs={"FROM_CREATE": "a b"})
    yield sandbox
    sandbox.kill()


@pytest.fixture
def folder(sandbox):
    path = unique("/home/user/work")
    assert sandbox.files.make_dir(path)
    return path


@pytest.fixture(scope="session")
def serving(both_clients):
    """A template in which server.py runs and has counted to 1."""
    sandbox = both_clients["sync"].Sandbox.create()
    sandbox.files.write("server.py", (FOLDER / "server.py").read_text())
    sandbox.files.write("server.pem", pathlib.Path(os.environ["STAGE_SERVER_PEM"]).read_text())
    sandbox.commands.run("python3 server.py", background=True, timeout=0).disconnect()
    eventually(lambda: knock(sandbox)[0] == 200)
    snapshot = sandbox.create_snapshot(name="serving")
    sandbox.kill()
    return snapshot.snapshot_id


@pytest.fixture
def made(client):
    """Sandboxes to kill after the test."""
    sandboxes = []
    yield sandboxes
    for sandbox in sandboxes:
        client.Sandbox.kill(sandbox.sandbox_id)


@pytest.fixture
def create(client, made):
    def create(*arguments, **options):
        made.append(client.Sandbox.create(*arguments, **options))
        return made[-1]

    return create
