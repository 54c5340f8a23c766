"""Walks through Postern's main job with a gateway of its own. Usage: demo.py POSTERN"""

import contextlib
import http.client
import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

import mocks

COUNTER = Path(__file__).with_name("counter.py").read_text()
TIMEOUT_SECONDS = 120
POLICY = """\
allow:
  - host: {host}:{port}
    internal: true  # the mock is on this machine
    credential: api
credentials:
  api: {{secret: api-key, as: bearer, env: API_KEY}}
"""


class Postern:
    """The command line, with a home in `folder`."""

    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary = binary
        self.folder = folder
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("POSTERN_") or name == "POSTERN_CACHE"
        } | {"POSTERN_HOME": str(folder / "home")}

    def quietly(self, *arguments: str, stdin: str = "", check: bool = True) -> str:
        return subprocess.run(
            [self.binary, *arguments],
            cwd=self.folder,
            env=self.env,
            input=stdin,
            stdout=subprocess.PIPE,
            text=True,
            check=check,
        ).stdout.strip()

    def __call__(self, line: str, stdin: str = "", check: bool = True) -> str:
        print(f"$ postern {line}")
        output = self.quietly(*shlex.split(line), stdin=stdin, check=check)
        if output:
            print(output)
        return output

    @contextlib.contextmanager
    def gateway(self, *flags: str) -> Iterator[None]:
        # In a session of its own, so that Ctrl-C leaves it up until the sandboxes are killed.
        process = subprocess.Popen(
            [self.binary, "up", *flags], cwd=self.folder, env=self.env, start_new_session=True
        )
        url = self.folder / "home/url"
        try:
            wait_until("the gateway starts", lambda: url.exists() or process.poll() is not None)
            expect(process.poll() is None, "the gateway starts")
            yield
        finally:
            if process.poll() is None:
                self.quietly("kill", "--label", "demo=yes", check=False)
                process.terminate()
            process.wait()


def expect(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"The demo failed. Expected: {what}.")


def wait_until(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        expect(time.monotonic() < deadline, what)
        time.sleep(0.05)


def fetch(url: str, token: str | None, path: str = "/") -> tuple[int, str]:
    parts = urlsplit(url)
    headers = {"Host": parts.netloc} | ({"Postern-Traffic-Token": token} if token else {})
    client = http.client.HTTPConnection("127.0.0.1", parts.port, timeout=TIMEOUT_SECONDS)
    with contextlib.closing(client):
        client.request("GET", path, headers=headers)
        response = client.getresponse()
        return response.status, response.read().decode().strip()


def visit(url: str, token: str | None, expected: str) -> None:
    began = time.monotonic()
    status, body = fetch(url, token)
    elapsed = (time.monotonic() - began) * 1000
    print(f"GET {url} {'with' if token else 'without'} the token")
    print(f"{status} after {elapsed:.0f} ms: {body}")
    expect(expected in f"{status} {body}", expected)


def step(title: str) -> None:
    print(f"\n== {title}")


def start_counter(postern: Postern, sandbox: str) -> tuple[str, str]:
    postern.quietly("exec", sandbox, "-d", "--", "python3", "-c", COUNTER)
    url, token = postern(f"url {sandbox} 8000 --plain"), postern.quietly("token", sandbox)
    wait_until("the app listens", lambda: fetch(url, token, "/ready")[0] == 404)
    return url, token


def tell_the_story(postern: Postern, key: str, api_port: int) -> None:
    step("Store a key, and write a policy that names it")
    postern(f"secret set api-key --host {mocks.HOST}", stdin=key)
    policy = POLICY.format(host=mocks.HOST, port=api_port)
    (postern.folder / "policy.yaml").write_text(policy)
    print(policy, end="")

    step("Create a sandbox. The first one waits for its template to be built and booted")
    postern("create --name agent --policy policy.yaml --label demo=yes")

    step("Plain curl gets in with a key that the sandbox never sees")
    reply = postern(f"exec agent -- curl -sS https://{mocks.HOST}:{api_port}/")
    placeholder = postern("exec agent -- printenv API_KEY")
    expect("Welcome" in reply and key not in reply + placeholder, "a welcome, and no key")

    step("Everything else is blocked, with the reason")
    postern("exec agent -- curl -sS https://elsewhere.example.test/", check=False)
    expect("deny" in postern("log agent"), "a denial in the log")

    step("An app in the sandbox has a private URL")
    url, token = start_counter(postern, "agent")
    visit(url, token, "200 Visit 1,")
    visit(url, None, "403")

    step("Frozen, it is only files. A request with the token wakes it where it was")
    postern("freeze agent")
    visit(url, None, "403")
    expect("frozen" in postern("ls"), "a frozen sandbox")
    visit(url, token, "200 Visit 2,")

    step("One more for your browser: public, and frozen again after 15 idle seconds")
    postern("create --name preview --public --idle 15s --policy none --label demo=yes")
    url, _ = start_counter(postern, "preview")
    postern("freeze preview")
    print(f"\nPreview link: {url}")


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    # Beside the base image, which can then be linked and need not be copied.
    cache = Path(os.environ.get("POSTERN_CACHE") or "/var/cache/postern")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="demo-", dir=cache.resolve()) as name:
        postern = Postern(Path(sys.argv[1]).resolve(), Path(name))
        key = f"demo-{secrets.token_hex(12)}"
        api_port = mocks.start_api(postern.folder, key)
        flags = f"--listen 127.0.0.1:0 --resolver 127.0.0.1:{mocks.start_dns()}"
        with postern.gateway(*flags.split(), "--upstream-ca", "ca.pem"):
            tell_the_story(postern, key, api_port)
            if os.environ.get("CI") != "true":
                home = postern.env["POSTERN_HOME"]
                print(f"To look around: sudo POSTERN_HOME={home} {postern.binary} ls")
                print("Ctrl-C ends the demo and removes its sandboxes.")
                signal.pause()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
