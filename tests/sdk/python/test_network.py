import e2b
import pytest
from e2b import ALL_TRAFFIC
from stage import API, OTHER, OTHER_ADDRESS, exchange, knock, reachable, setting, visit

EVERYTHING = {API, OTHER, OTHER_ADDRESS}


def test_each_update_replaces_what_the_sandbox_reaches(client, create):
    sandbox = create(allow_internet_access=False)
    assert sandbox.get_info().allow_internet_access is False
    assert reachable(sandbox) == set()
    for network, expected in [
        ({"allow_out": [API], "deny_out": [ALL_TRAFFIC]}, {API}),
        ({"allow_out": ["*.example.test"], "deny_out": [ALL_TRAFFIC]}, {API, OTHER}),
        ({"allow_out": [OTHER_ADDRESS], "deny_out": [ALL_TRAFFIC]}, {OTHER_ADDRESS}),
        ({"deny_out": [OTHER_ADDRESS]}, {API}),
        ({"allow_out": [OTHER_ADDRESS], "deny_out": ["198.51.100.0/24"]}, {OTHER, OTHER_ADDRESS}),
        # Unlike at E2B, an allow list restricts by itself, and a name may be denied.
        ({"allow_out": [API]}, {API}),
        ({"deny_out": [API]}, {OTHER, OTHER_ADDRESS}),
        ({"allow_internet_access": False}, set()),
    ]:
        sandbox.update_network(network)
        assert reachable(sandbox) == expected, network
    client.Sandbox.update_network(sandbox.sandbox_id, {})
    assert reachable(sandbox) == EVERYTHING


def test_the_network_is_reported_and_survives_a_pause_and_a_bad_update(create):
    network = {"allow_out": [API], "deny_out": [ALL_TRAFFIC]}
    sandbox = create(network=network)
    with pytest.raises(e2b.SandboxException, match="400.*not a host!"):
        sandbox.update_network({"allow_out": ["not a host!"]})
    sandbox.pause()
    assert sandbox.get_info().network.items() >= network.items()
    assert reachable(sandbox.connect()) == {API}


def test_rules_set_headers_for_their_host_alone(create):
    rules = setting(API, {"X-Team": "blue", "User-Agent": "replaced"})
    sandbox = create(network={"rules": rules})
    assert sandbox.get_info().network["rules"] == rules
    api, other, _ = exchange(sandbox, API, OTHER, flags="-A own")
    assert (api["x-team"], api["user-agent"]) == ("blue", "replaced")
    assert (other.get("x-team"), other["user-agent"]) == (None, "own")

    wide = setting("*.example.test", {"X-Wide": "yes"})
    sandbox.update_network({"rules": wide | setting(API, {"X-Team": "red"})})
    api, other, _ = exchange(sandbox, API, OTHER)
    assert (api["x-team"], api.get("x-wide")) == ("red", None)
    assert (other.get("x-team"), other["x-wide"]) == (None, "yes")


def test_rules_grant_no_access(create):
    rules = setting(API, {"X-Team": "blue"})
    sandbox = create(network={"rules": rules, "allow_out": [OTHER], "deny_out": [ALL_TRAFFIC]})
    assert reachable(sandbox) == {OTHER}
    with pytest.raises(e2b.CommandExitException):
        exchange(sandbox, API)


def test_ports_are_public_and_reach_loopback_by_default(create, serving):
    sandbox = create(serving)
    assert visit(sandbox)["headers"]["host"] == sandbox.get_host(8000)
    assert visit(sandbox, 8001)["count"] == 3
    status, body = knock(sandbox, 8002)
    assert status == 502 and b"port is not open" in body


def test_a_private_sandbox_wants_its_traffic_token(client, create, serving):
    sandbox = create(serving, network={"allow_public_traffic": False})
    header = "e2b-traffic-access-token"
    assert knock(sandbox)[0] == knock(sandbox, headers={header: "wrong"})[0] == 403
    answer = visit(sandbox, headers={header: sandbox.traffic_access_token})
    assert answer["count"] == 2 and header not in answer["headers"]
    assert sandbox.files.exists("server.py")

    sandbox.update_network({})
    sandbox.pause()
    again = client.Sandbox.connect(sandbox.sandbox_id)
    assert again.traffic_access_token == sandbox.traffic_access_token
    assert again.get_info().network["allow_public_traffic"] is False
    assert knock(again)[0] == 403


def test_the_way_in_is_shaped_at_create(create, serving):
    network = {
        "mask_request_host": "app.example.test:${PORT}",
        "https_ports": [8443],
        "expose_localhost_ports": False,
    }
    sandbox = create(serving, network=network)
    assert sandbox.get_info().network.items() >= network.items()
    for port in [8000, 8443]:
        assert visit(sandbox, port)["headers"]["host"] == f"app.example.test:{port}"
    assert knock(sandbox, 8001)[0] == 502
    assert sandbox.files.exists("server.py")
