"""The world around the gateway, as tests/e2e/sdks.rs sets it."""

import http.client
import json
import os
import pathlib
import time
import urllib.parse
import uuid

FOLDER = pathlib.Path(__file__).parents[1]
GATEWAY = urllib.parse.urlsplit(os.environ["E2B_API_URL"])
API, OTHER = "api.example.test", "other.example.test"
OTHER_ADDRESS = os.environ["STAGE_OTHER_ADDRESS"]
LOGIN = {"username": "builder", "password": "made-up-password"}


def unique(stem):
    return f"{stem}-{uuid.uuid4().hex[:8]}"


def eventually(probe):
    """The first true answer of `probe`."""
    deadline = time.monotonic() + 120
    while not (answer := probe()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.1)
    return answer


def pages(paginator):
    found = []
    while paginator.has_next:
        found.append(paginator.next_items())
        assert len(found) < 100, "the pages never end"
    return found


def items(paginator):
    return [item for page in pages(paginator) for item in page]


def fetch(url, method="GET", body=None, headers=None):
    """Status and body. It goes to the gateway, whatever the URL's host."""
    url = urllib.parse.urlsplit(url)
    connection = http.client.HTTPConnection(GATEWAY.hostname, GATEWAY.port, timeout=120)
    try:
        headers = {"Host": url.netloc, **(headers or {})}
        connection.request(method, f"{url.path}?{url.query}", body, headers)
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def knock(sandbox, port=8000, headers=None):
    return fetch(f"http://{sandbox.get_host(port)}/", headers=headers)


def visit(sandbox, port=8000, headers=None):
    """What server.py answers."""
    status, body = knock(sandbox, port, headers)
    assert status == 200, body
    return json.loads(body)


def output(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def arrivals(mark):
    """The requests that reached an origin with `mark` in their path."""
    lines = pathlib.Path(os.environ["STAGE_LEDGER"]).read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if mark in entry["path"]]


def reachable(sandbox):
    """Which of the two names and the bare address the sandbox gets a request through to."""
    mark = unique("probe")
    urls = [f"http://{host}/{mark}/{host}" for host in [API, OTHER, OTHER_ADDRESS]]
    sandbox.commands.run(f"curl -s -m 20 {' '.join(urls)}; true")
    return {entry["path"].split("/")[-1] for entry in arrivals(mark)}


def exchange(sandbox, *hosts, flags=""):
    """The headers that arrive at each host over HTTPS, then the text that the sandbox got back."""
    mark = unique("exchange")
    text = output(sandbox, f"curl -sS {flags} " + " ".join(f"https://{h}/{mark}" for h in hosts))
    arrived = arrivals(mark)
    assert [entry["origin"] for entry in arrived] == list(hosts), text
    return *(entry["headers"] for entry in arrived), text


def setting(host, headers):
    """E2B's `rules`, for one host."""
    return {host: [{"transform": {"headers": headers}}]}
