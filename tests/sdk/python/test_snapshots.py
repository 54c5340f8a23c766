import e2b
import pytest
from stage import API, items, pages, reachable, unique, visit


def test_forks_carry_on_from_the_same_moment_and_then_part(client, create, made, serving):
    source = create(serving, network={"allow_out": [API], "deny_out": [e2b.ALL_TRAFFIC]})
    assert visit(source)["count"] == 2
    made += source.fork(count=2, timeout=600)
    made += client.Sandbox.fork(source.sandbox_id, timeout=600)
    assert len({sandbox.sandbox_id for sandbox in made}) == 4
    assert [visit(sandbox)["count"] for sandbox in made] == [3] * 4

    made[1].files.write("mine", "x")
    assert [sandbox.files.exists("mine") for sandbox in made] == [False, True, False, False]
    assert reachable(made[2]) == {API}


def test_a_snapshot_outlives_its_sandbox_until_it_is_deleted(client, create, serving):
    source, name = create(serving), unique("saved")
    source.files.write("note", "before")
    unnamed = source.create_snapshot()
    assert visit(source)["count"] == 2
    source.files.write("note", "after")
    named = client.Sandbox.create_snapshot(source.sandbox_id, name=name)
    assert name in named.names[0]

    paged = pages(source.list_snapshots(limit=1))
    assert paged == [[named], [unnamed]]
    assert items(client.Sandbox.list_snapshots(name=name)) == [named]

    source.kill()
    early, late = create(unnamed.snapshot_id), create(name)
    assert (early.files.read("note"), visit(early)["count"]) == ("before", 2)
    assert (late.files.read("note"), visit(late)["count"]) == ("after", 3)

    for snapshot in [named, unnamed]:
        assert client.Sandbox.delete_snapshot(snapshot.snapshot_id) is True
        assert client.Sandbox.delete_snapshot(snapshot.snapshot_id) is False
        assert snapshot not in items(client.Sandbox.list_snapshots())
        with pytest.raises(e2b.SandboxException, match="404"):
            create(snapshot.snapshot_id)
    assert visit(late)["count"] == 4
