import e2b
import pytest
from stage import LOGIN, output, unique

REMOTE = "https://git.example.test/acme/app.git"


def test_a_repository_is_made_and_edited(sandbox, folder):
    git, note = sandbox.git, f"{folder}/note"
    git.init(folder, initial_branch="trunk")
    git.configure_user("An Agent", "agent@example.test", scope="local", path=folder)
    git.set_config("core.abbrev", "12", scope="local", path=folder)
    assert git.get_config("core.abbrev", scope="local", path=folder) == "12"
    sandbox.files.write(note, "first")
    git.add(folder)
    assert [(f.name, f.status) for f in git.status(folder).file_status] == [("note", "added")]
    git.commit(folder, "it's the first")

    git.create_branch(folder, "side")
    sandbox.files.write(note, "second")
    git.restore(folder, ["note"])
    assert sandbox.files.read(note) == "first"
    git.commit(folder, "undone", allow_empty=True)
    git.reset(folder, mode="hard", target="HEAD~")
    assert output(sandbox, "git log --format=%an:%s", cwd=folder) == "An Agent:it's the first"
    assert git.branches(folder) == e2b.GitBranches(["side", "trunk"], "side")
    git.checkout_branch(folder, "trunk")
    git.delete_branch(folder, "side")
    assert git.branches(folder) == e2b.GitBranches(["trunk"], "trunk")
    with pytest.raises(e2b.GitUpstreamException):
        git.pull(folder)


def test_work_travels_through_a_server_that_wants_a_password(sandbox, folder):
    git, branch, first, second = sandbox.git, unique("work"), f"{folder}/1", f"{folder}/2"
    with pytest.raises(e2b.GitAuthException):
        git.clone(REMOTE, first)
    git.clone(REMOTE, first, **LOGIN)
    assert git.remote_get(first, "origin") == REMOTE
    git.create_branch(first, branch)
    sandbox.files.write(f"{first}/README", branch)
    git.add(first, files=["README"])
    git.commit(first, "Change it", author_name="An Agent", author_email="agent@example.test")
    git.push(first, "origin", branch, **LOGIN)

    git.dangerously_authenticate(host="git.example.test", **LOGIN)
    git.init(second)
    git.remote_add(second, "origin", REMOTE)
    git.pull(second, "origin", branch)
    assert sandbox.files.read(f"{second}/README") == branch
