"""Holds the table in docs/e2b.md to the installed SDK and to what the other tests called."""

import surface


def offered_by(client):
    return surface.methods(of_async=client.prefix == "Async")


def test_every_public_method_is_in_the_table(client):
    assert {method[:2] for method in offered_by(client)} - set(surface.documented()) == set()


def test_every_method_did_what_the_table_says(client):
    statuses = surface.documented()
    evidence = {"Works": client.returned, "Shorthand": client.returned, "Refused": client.called}
    offered = offered_by(client)
    assert {m for m in offered if m not in evidence.get(statuses.get(m[:2]), ())} == set()
