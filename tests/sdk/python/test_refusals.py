"""What Postern cannot do is refused by name."""

import e2b
import pytest
from stage import API, items, setting, unique

IMAGE = "images.example.test/acme/tiny:1"
EGRESS = [
    ("egressProxy", {"egress_proxy": {"address": "proxy.example.test:1080"}}),
    ("dnsServers", {"dns_servers": ["192.0.2.53"]}),
    ("iam.tokens", {"rules": setting(API, {"X-Id": "${e2b.identity.tokens.cloud}"})}),
]


def test_create_refuses_and_makes_nothing(client):
    token = client.Secret.iam_token(audience="cloud.example.test", token_type="X509-SVID")
    mark = {"mark": unique("refused")}
    for field, options in [
        ("mcp", {"mcp": {"time": {}}}),
        ("iam", {"iam": {"tokens": {"cloud": token}}}),
        *((field, {"network": network}) for field, network in EGRESS),
    ]:
        with pytest.raises(e2b.SandboxException, match=f"400.*{field}"):
            client.Sandbox.create(metadata=mark, **options)
    assert items(client.Sandbox.list(e2b.SandboxQuery(mark))) == []


def test_a_running_sandbox_refuses(sandbox):
    for field, network in EGRESS:
        with pytest.raises(e2b.SandboxException, match=f"400.*{field}"):
            sandbox.update_network(network)
    for field, size in [("cpuCount", {"cpu_count": 1}), ("memoryMB", {"memory_mb": 512})]:
        with pytest.raises(e2b.SandboxException, match=f"400.*{field}"):
            sandbox.connect(on_resume=size)


def test_no_mcp_gateway_runs(sandbox):
    assert sandbox.get_mcp_url() == f"https://{sandbox.get_host(50005)}/mcp"
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.get_mcp_token()


def test_builds_from_what_is_not_here_are_refused(client):
    new = client.Template
    containers = new().from_template("devcontainer").beta_dev_container_prebuild("/app")
    for cause, template in [
        ("(?i:aws)", new().from_aws_registry(IMAGE, "made-up", "made-up", "eu-west-1")),
        ("(?i:gcp)", new().from_gcp_registry(IMAGE, {"type": "made-up"})),
        ("mcp-gateway", new().from_template("mcp-gateway").add_mcp_server("time")),
        ("devcontainer", containers.beta_set_dev_container_start("/app")),
    ]:
        with pytest.raises(e2b.BuildException, match=cause):
            client.Template.build(template, unique("refused"))
