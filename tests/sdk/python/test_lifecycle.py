import datetime
import os

import e2b
import pytest
from e2b import SandboxQuery, SandboxState
from stage import eventually, items, knock, output, pages, unique, visit

RUNNING, PAUSED = SandboxState.RUNNING, SandboxState.PAUSED


def now():
    return datetime.datetime.now(datetime.timezone.utc)


def assert_deadline(sandbox, seconds, change):
    """`change` puts the deadline `seconds` after some moment while it ran."""
    before = now()
    change()
    after, second = now(), datetime.timedelta(seconds=1)
    assert before - second <= sandbox.get_info().end_at - seconds * second <= after + second


def assert_rebooted(sandbox):
    assert sandbox.files.read("kept") == "on disk"
    status, body = knock(sandbox)
    assert status == 502 and b"port is not open" in body


def test_a_sandbox_is_described_as_it_was_asked_for(client, create):
    before, metadata = now().replace(microsecond=0), {"task": "a b", "empty": ""}
    sandbox = create(metadata=metadata)
    info = sandbox.get_info()
    assert (info.sandbox_id, info.name, info.state) == (sandbox.sandbox_id, "base", RUNNING)
    assert (info.metadata, info.cpu_count, info.memory_mb) == (metadata, 2, 1024)
    assert info.lifecycle == {"on_timeout": "kill", "auto_resume": False, "paused_retention": None}
    assert before <= info.started_at <= now()
    assert before <= info.end_at - datetime.timedelta(seconds=300) <= now()
    assert client.Sandbox.get_info(sandbox.sandbox_id) == info
    assert sandbox.is_running()


def test_the_size_is_the_callers(create):
    sandbox = create(cpu_count=1, memory_mb=512, request_timeout=300)
    cpus, memory = output(sandbox, "nproc; awk '/MemTotal/ { print $2 }' /proc/meminfo").split()
    assert cpus == "1" and 400 << 10 < int(memory) <= 512 << 10


def test_a_repeated_create_gives_the_same_sandbox(create):
    key = unique("key")
    first, again = create(idempotency_key=key), create(idempotency_key=key)
    assert again.sandbox_id == first.sandbox_id
    assert again.files.exists("/etc/hostname")


def test_a_bound_client_uses_its_own_key(client, sandbox):
    good, *_ = client.classes_of(e2b.E2B(api_key=os.environ["POSTERN_API_KEY"]))
    assert good.get_info(sandbox.sandbox_id).state == RUNNING
    bad, *_ = client.classes_of(e2b.E2B(api_key="e2b_" + "0" * 40))
    with pytest.raises(e2b.AuthenticationException):
        bad.get_info(sandbox.sandbox_id)


def test_a_killed_sandbox_is_gone_by_every_route(client, create):
    sandbox = create()
    waiting = sandbox.commands.run("sleep 600", background=True)
    client.enter(sandbox, lambda: sandbox.files.write("note", "x"))
    assert not sandbox.is_running()
    assert sandbox.kill() is False
    for attempt in [
        waiting.wait,
        lambda: sandbox.commands.run("true"),
        lambda: sandbox.files.exists("note"),
        lambda: sandbox.files.read("note"),
    ]:
        with pytest.raises(e2b.SandboxNotRunningException):
            attempt()
    for attempt in [
        sandbox.get_info,
        sandbox.get_metrics,
        sandbox.connect,
        sandbox.pause,
        sandbox.fork,
        sandbox.create_snapshot,
        lambda: sandbox.set_timeout(9),
        lambda: sandbox.set_paused_retention(3600),
        lambda: sandbox.update_network({}),
    ]:
        with pytest.raises(e2b.SandboxNotFoundException):
            attempt()
    with pytest.raises(e2b.SandboxException, match="404.*no-such-template"):
        create("no-such-template")


def test_the_deadline_moves_and_then_kills(client, create):
    sandbox = create(timeout=900)
    assert_deadline(sandbox, 600, lambda: sandbox.set_timeout(600))
    assert_deadline(sandbox, 2000, lambda: sandbox.connect(timeout=2000))
    extended = sandbox.get_info().end_at
    sandbox.connect(timeout=10)
    assert sandbox.get_info().end_at == extended
    client.Sandbox.set_timeout(sandbox.sandbox_id, 1)
    eventually(lambda: not sandbox.is_running())
    with pytest.raises(e2b.SandboxNotFoundException):
        sandbox.connect()


def test_a_pause_keeps_memory_and_only_connect_ends_it(client, create, serving):
    sandbox = create(serving)
    own_id = sandbox.sandbox_id
    for count, pause in enumerate(
        [
            lambda: sandbox.pause(strict=True),
            sandbox.beta_pause,
            lambda: client.Sandbox.pause(own_id),
            lambda: client.Sandbox.beta_pause(own_id),
        ],
        start=2,
    ):
        assert pause() is True
        assert pause() is False
        status, body = knock(sandbox)
        assert status == 502 and b"was not found" in body
        with pytest.raises(e2b.SandboxNotRunningException):
            sandbox.commands.run("true")
        assert not sandbox.is_running()
        assert sandbox.get_info().state == PAUSED
        assert_deadline(sandbox, 700, lambda: sandbox.connect(timeout=700))
        assert visit(sandbox)["count"] == count
    assert sandbox.files.exists("server.py")


def test_a_pause_of_the_filesystem_keeps_files_alone(create, serving):
    sandbox = create(serving)
    sandbox.files.write("kept", "on disk")
    assert sandbox.pause(mode="filesystem")
    assert_rebooted(sandbox.connect(request_timeout=300))


@pytest.mark.slow
def test_a_resume_may_reboot(create, serving):
    sandbox = create(serving)
    sandbox.files.write("kept", "on disk")
    sandbox.pause()
    assert_rebooted(sandbox.connect(on_resume="reboot", request_timeout=300))


@pytest.mark.slow
def test_the_deadline_may_pause_the_filesystem_alone(create, serving):
    sandbox = create(serving, lifecycle={"on_timeout": {"action": "pause", "mode": "filesystem"}})
    sandbox.files.write("kept", "on disk")
    sandbox.set_timeout(1)
    eventually(lambda: sandbox.get_info().state == PAUSED)
    assert_rebooted(sandbox.connect(request_timeout=300))


@pytest.mark.slow
def test_a_snapshot_of_the_filesystem_boots_afresh(create, serving):
    source = create(serving)
    source.files.write("kept", "on disk")
    snapshot = source.create_snapshot(mode="filesystem")
    assert visit(source)["count"] == 2
    assert_rebooted(create(snapshot.snapshot_id, request_timeout=300))


def test_the_deadline_may_pause(create, serving):
    sandbox = create(serving, lifecycle={"on_timeout": "pause"})
    assert visit(sandbox)["count"] == 2
    sandbox.set_timeout(1)
    eventually(lambda: sandbox.get_info().state == PAUSED)
    assert knock(sandbox)[0] == 502
    assert visit(sandbox.connect())["count"] == 3


def test_with_auto_resume_traffic_ends_a_pause(create, serving):
    sandbox = create(serving, lifecycle={"on_timeout": "pause", "auto_resume": True})
    assert sandbox.get_info().lifecycle["auto_resume"] is True
    sandbox.set_timeout(1)
    eventually(lambda: sandbox.get_info().state == PAUSED)
    assert visit(sandbox)["count"] == 2
    info = sandbox.get_info()
    assert info.state == RUNNING and info.end_at > now()
    assert sandbox.pause()
    assert output(sandbox, "echo awake") == "awake"


def test_retention_dates_the_end_of_a_paused_sandbox(client, create):
    sandbox = create(lifecycle={"on_timeout": "pause", "paused_retention": 3600})
    assert sandbox.get_info().lifecycle["paused_retention"] == 3600
    sandbox.set_paused_retention(7200)
    before = now().replace(microsecond=0)
    sandbox.pause()
    assert before <= sandbox.get_info().paused_expires_at - datetime.timedelta(hours=2) <= now()
    client.Sandbox.set_paused_retention(sandbox.sandbox_id, None)
    info = sandbox.get_info()
    assert (info.paused_expires_at, info.lifecycle["paused_retention"]) == (None, None)
    assert sandbox.kill() is True


def test_lists_are_filtered_ordered_and_paged(client, create, serving):
    group = {"a&b c": unique("50% + ž=/")}
    first = create(metadata=group | {"rank": "1"})
    second = create(serving, metadata=group)
    third = create(metadata=group)
    a, b, c = (sandbox.sandbox_id for sandbox in [first, second, third])
    second.pause()

    def listed(metadata=group, order=None, **query):
        found = items(client.Sandbox.list(SandboxQuery(metadata, **query), order=order))
        return [info.sandbox_id for info in found]

    assert listed() == [c, b, a]
    assert listed(order="asc") == [a, b, c]
    assert listed(group | {"rank": "1"}) == [a]
    assert listed(state=[PAUSED]) == listed(template=serving) == [b]
    assert listed(state=[RUNNING]) == listed(template="base") == [c, a]
    assert listed(state=[RUNNING, PAUSED], started_after=first.get_info().started_at)[:2] == [c, b]
    assert listed(started_after=now() + datetime.timedelta(hours=1)) == []

    paginator = client.Sandbox.list(SandboxQuery(group), limit=2)
    assert [info.sandbox_id for info in paginator.next_items()] == [c, b]
    third.kill()
    rest = client.Sandbox.list(SandboxQuery(group), limit=2, next_token=paginator.next_token)
    assert [[info.metadata for info in page] for page in pages(rest)] == [[group | {"rank": "1"}]]


def test_metrics_follow_the_guest(client, sandbox):
    last = eventually(sandbox.get_metrics)[-1]
    assert last.cpu_count == 2 and 0 <= last.cpu_used_pct <= 100
    assert 0 < last.mem_used < last.mem_total <= 1 << 30
    assert 0 < last.disk_used < last.disk_total

    sandbox.commands.run("fallocate -l 1G /var/tmp/ballast")
    eventually(lambda: sandbox.get_metrics()[-1].disk_used > last.disk_used + (900 << 20))
    second = datetime.timedelta(seconds=1)
    later = client.Sandbox.get_metrics(sandbox.sandbox_id, start=last.timestamp + second)
    assert later and all(sample.timestamp > last.timestamp for sample in later)
    assert sandbox.get_metrics(end=last.timestamp + second)[-1] == last
