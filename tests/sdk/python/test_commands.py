import hashlib

import e2b
import pytest
from stage import eventually, output


def pids(sandbox):
    return [process.pid for process in sandbox.commands.list()]


def test_output_arrives_whole_and_through_callbacks(sandbox):
    out, err = [], []
    result = sandbox.commands.run(
        "seq 30000; printf 'žluť 🙂' >&2", on_stdout=out.append, on_stderr=err.append
    )
    assert result.stdout == "".join(out) == "".join(f"{n}\n" for n in range(1, 30001))
    assert result.stderr == "".join(err) == "žluť 🙂"
    assert (result.exit_code, result.error) == (0, None)


def test_a_failure_carries_its_code_and_output(sandbox):
    with pytest.raises(e2b.CommandExitException) as caught:
        sandbox.commands.run("echo out; echo err >&2; exit 3")
    failure = caught.value
    assert (failure.exit_code, failure.stdout, failure.stderr) == (3, "out\n", "err\n")


def test_user_folder_variables_and_shell_are_the_callers(sandbox):
    show = 'echo "$(id -un) $PWD $FROM_CREATE $OWN"'
    assert output(sandbox, show) == "user /home/user a b"
    chosen = {"user": "root", "cwd": "/tmp", "envs": {"OWN": "it's", "FROM_CREATE": "c"}}
    assert output(sandbox, show, **chosen) == "root /tmp c it's"
    assert output(sandbox, "echo $0", shell=["/bin/sh", "-c"]) == "/bin/sh"
    with pytest.raises(e2b.AuthenticationException, match="nobody-here"):
        sandbox.commands.run("true", user="nobody-here")
    with pytest.raises(e2b.InvalidArgumentException, match="/missing"):
        sandbox.commands.run("true", cwd="/missing")


def test_a_timeout_ends_the_command(sandbox):
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 601", timeout=1)
    eventually(lambda: all("sleep 601" not in p.args for p in sandbox.commands.list()))


def test_background_commands_are_listed_and_killed(sandbox):
    first = sandbox.commands.run("sleep 600", background=True, cwd="/tmp", envs={"A": "1"})
    second = sandbox.commands.run("sleep 600", background=True)
    [listed] = [process for process in sandbox.commands.list() if process.pid == first.pid]
    assert (listed.cmd, listed.args) == ("/bin/bash", ["-l", "-c", "sleep 600"])
    assert (listed.cwd, listed.envs) == ("/tmp", {"A": "1"})

    assert first.kill() and sandbox.commands.kill(second.pid)
    for handle in [first, second]:
        with pytest.raises(e2b.CommandExitException) as caught:
            handle.wait()
        assert caught.value.exit_code == 137
        assert handle.pid not in pids(sandbox)
    assert sandbox.commands.kill(first.pid) is False
    with pytest.raises(e2b.NotFoundException):
        sandbox.commands.connect(first.pid)


def test_input_is_closed_unless_asked_for(sandbox):
    assert output(sandbox, "cat; echo ended") == "ended"


def test_input_arrives_in_order_by_every_way(client, sandbox):
    handle = sandbox.commands.run("sha256sum", background=True, stdin=True)
    binary = bytes(range(256)) * 400
    handle.send_stdin("é")
    sandbox.commands.send_stdin(handle.pid, binary)
    client.stream_input(sandbox.commands, handle.pid, ["one", binary, "two"])
    handle.close_stdin()
    expected = hashlib.sha256("é".encode() + binary + b"one" + binary + b"two").hexdigest()
    assert handle.wait().stdout.split()[0] == expected


def test_a_command_outlives_its_connection_and_is_reattached(client, sandbox):
    handle = sandbox.commands.run("tr a-z A-Z", background=True, stdin=True)
    handle.disconnect()
    elsewhere = client.Sandbox.connect(sandbox.sandbox_id)
    again = elsewhere.commands.connect(handle.pid)
    elsewhere.commands.send_stdin(handle.pid, "still here")
    elsewhere.commands.close_stdin(handle.pid)
    assert again.wait().stdout == "STILL HERE"


def test_a_terminal_is_typed_into_and_resized(client, sandbox):
    screen = bytearray()

    def start(**options):
        size = e2b.PtySize(rows=24, cols=80)
        return sandbox.pty.create(size, user="root", cwd="/tmp", envs={"A": "1"}, **options)

    handle, wait = client.terminal(start, screen.extend)
    sandbox.pty.send_stdin(handle.pid, b"echo $(stty size) $TERM $USER $PWD $A\n")
    eventually(lambda: b"24 80 xterm-256color root /tmp 1" in screen)
    sandbox.pty.resize(handle.pid, e2b.PtySize(rows=50, cols=132))
    client.stream_input(sandbox.pty, handle.pid, [b"stty si", b"ze; exit 0\n"])
    assert wait().exit_code == 0
    assert b"50 132" in screen


def test_a_terminal_is_reattached_and_killed(client, sandbox):
    screen = bytearray()
    unread = {"on_data": lambda _: None} if client.prefix else {}
    first = sandbox.pty.create(e2b.PtySize(rows=24, cols=80), **unread)
    sandbox.pty.send_stdin(first.pid, b"kept=42\n")
    first.disconnect()

    _, wait = client.terminal(lambda **o: sandbox.pty.connect(first.pid, **o), screen.extend)
    sandbox.pty.send_stdin(first.pid, b"echo value-$kept\n")
    eventually(lambda: b"value-42" in screen)
    assert sandbox.pty.kill(first.pid)
    with pytest.raises(e2b.CommandExitException):
        wait()
    assert sandbox.pty.kill(first.pid) is False
