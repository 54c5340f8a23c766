import base64
import json

import e2b
import pytest
from stage import API, OTHER, exchange, output, pages, setting, unique


def test_secrets_are_kept_listed_and_destroyed(client):
    secrets, name = client.Secret, unique("token")
    made = secrets.create(name.upper(), "made-up-1", metadata={"team": "blue"})
    assert (made.name, made.version, made.metadata) == (name, 1, {"team": "blue"})
    assert secrets.get_info(name) == secrets.get_info(made.secret_id) == made
    with pytest.raises(e2b.SecretException, match="409"):
        secrets.create(name, "made-up-2")

    updated = secrets.update(made.secret_id, "made-up-2")
    assert (updated.secret_id, updated.version) == (made.secret_id, 2)
    assert (updated.metadata, updated.created_at) == (made.metadata, made.created_at)
    assert secrets.update(name, "made-up-3", metadata={"team": "red"}).metadata == {"team": "red"}

    another = secrets.create(unique("token"), "made-up-4")
    paged = pages(secrets.list(limit=1))
    assert {len(page) for page in paged} == {1}
    assert {made.secret_id, another.secret_id} <= {page[0].secret_id for page in paged}
    assert "made-up" not in repr(paged)

    assert secrets.exists(name) and secrets.destroy(name)
    assert not secrets.exists(name) and not secrets.destroy(name)
    for attempt in [lambda: secrets.get_info(name), lambda: secrets.update(name, "x")]:
        with pytest.raises(e2b.SecretNotFoundException):
            attempt()


def test_a_secret_reaches_its_origin_and_never_the_guest(client, create):
    name, value = unique("token"), unique("made-up")
    client.Secret.create(name, value)
    rules = setting(API, {"Authorization": f"Bearer {client.Secret.fill(name)}"})
    sandbox = create(network={"rules": rules})
    api, other, echoed = exchange(sandbox, API, OTHER)
    assert (api["authorization"], other.get("authorization")) == (f"Bearer {value}", None)
    assert "Bearer ***" in echoed and value not in echoed
    assert value not in output(
        sandbox, "cat /proc/[0-9]*/environ /etc/postern/*; true", user="root"
    )
    assert sandbox.get_info().network["rules"] == rules

    client.Secret.update(name, "made-up-anew")
    assert exchange(sandbox, API)[0]["authorization"] == "Bearer made-up-anew"
    client.Secret.destroy(name)
    with pytest.raises(e2b.CommandExitException):
        exchange(sandbox, API, flags="--fail")


def test_a_randomized_placeholder_is_filled_only_where_the_guest_sends_it(client, create):
    value = unique("made-up")
    secret = client.Secret.create(unique("token"), value, randomized_placeholder=True)
    header = f"Bearer {client.Secret.fill(secret)}"
    assert secret.name not in header
    sandbox = create(network={"rules": setting(API, {"Authorization": header})})
    api, other, echoed = exchange(sandbox, API, OTHER, flags=f"-H 'Authorization: {header}'")
    assert (api["authorization"], other["authorization"]) == (f"Bearer {value}", header)
    assert value not in echoed
    assert "authorization" not in exchange(sandbox, API, flags="-H 'Authorization: own'")[0]


def test_an_identity_token_reaches_its_origin_and_never_the_guest(client, create):
    token = client.Secret.iam_token(audience="cloud.example.test", token_type="JWT-SVID")
    rules = setting(API, {"Authorization": "Bearer ${e2b.identity.tokens.cloud}"})
    sandbox = create(iam={"tokens": {"cloud": token}}, network={"rules": rules})
    api, other, echoed = exchange(sandbox, API, OTHER)
    _, payload, signature = api["authorization"].split(".")
    claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
    assert (claims["aud"], claims["sandbox_id"]) == ("cloud.example.test", sandbox.sandbox_id)
    assert claims["sub"].startswith("spiffe://") and "policy" not in claims
    assert "authorization" not in other and signature not in echoed
