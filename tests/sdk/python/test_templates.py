import json

import e2b
import pytest
from e2b import TemplateBuildStatus as Status
from stage import FOLDER, LOGIN, eventually, fetch, items, output, pages, unique

CONTEXT = FOLDER / "context"
IMAGE = "images.example.test/acme/tiny:1"
SMALL = {"cpu_count": 1, "memory_mb": 512}


def web_template(client):
    return (
        client.Template(file_context_path=CONTEXT)
        .from_template("base")
        .set_envs({"MODE": "a b"})
        .make_dir("/srv/site", user="root")
        .copy("app", "/srv/site", user="user")
        .copy_items([{"src": "tool", "dest": "/usr/local/bin/", "mode": 0o755, "gzip": False}])
        .set_user("root")
        .rename("/srv/site/lib/nested.txt", "/srv/site/moved.txt")
        .remove("/srv/site/lib", recursive=True)
        .make_symlink("index.html", "/srv/site/link")
        .set_user("user")
        .set_workdir("/srv/site")
        .run_cmd(['echo "built in $PWD with $MODE"', "tool >/tmp/builder"])
        .set_start_cmd("python3 -m http.server 8000", client.e2b.wait_for_port(8000))
    )


@pytest.fixture(scope="module")
def web(client):
    logs, name = [], unique("web")
    options = {"tags": ["v1"], "on_build_logs": logs.append, "skip_cache": not client.prefix}
    build = client.Template.build(web_template(client), name, **SMALL, **options)
    return build, [entry.message for entry in logs]


def test_every_step_of_a_build_shows_in_its_sandboxes(create, web):
    build, _ = web
    sandbox = create(f"{build.name}:v1")
    assert fetch(f"http://{sandbox.get_host(8000)}/link") == (200, b"hello from the context\n")
    script = 'echo "$MODE" $PWD $(nproc) $(ls) $(stat -c %U index.html) $(cat /tmp/builder)'
    assert output(sandbox, script) == "a b /srv/site 1 index.html link moved.txt user tool of user"


def test_a_build_is_described(client, web):
    build, logs = web
    templates = client.Template
    status = templates.get_build_status(build)
    messages = [entry.message for entry in status.log_entries]
    assert status.status == Status.READY and messages
    assert logs[-len(messages) - 1 : -1] == messages
    assert templates.get_build_status(build, len(messages)).log_entries == []

    assert templates.exists(build.name) and templates.alias_exists("base")
    assert not templates.exists("no-such-template")
    info = templates.get_info(build.name)
    assert (info.template_id, info.build_status) == (build.template_id, Status.READY)
    paged = pages(templates.list(limit=1))
    [listed] = [page[0] for page in paged if page[0].template_id == build.template_id]
    assert (listed.build_id, listed.cpu_count, listed.memory_mb) == (build.build_id, 1, 512)
    with pytest.raises(e2b.TemplateNotFoundException):
        templates.get_info("no-such-template")


def test_tags_choose_among_builds_and_a_failure_changes_nothing(client, create, web):
    templates, name = client.Template, unique("tagged")

    def marking(command):
        return templates().from_template(f"{web[0].name}:v1").skip_cache().run_cmd(command)

    def tags():
        return {tag.tag: tag.build_id for tag in templates.get_tags(first.template_id)}

    first = templates.build(marking("echo one >/tmp/mark"), name, **SMALL)
    assigned = templates.assign_tags(name, ["stable", "spare"])
    assert (assigned.build_id, sorted(assigned.tags)) == (first.build_id, ["spare", "stable"])
    templates.remove_tags(name, "spare")

    failing = marking("echo the $((6 * 7))nd cause; exit 7")
    second = templates.build_in_background(failing, name, **SMALL)
    eventually(lambda: templates.get_build_status(second).status == Status.ERROR)
    status = templates.get_build_status(second)
    assert "7" in status.reason.message
    assert any("the 42nd cause" in entry.message for entry in status.log_entries)

    assert tags() == {"default": first.build_id, "stable": first.build_id}
    builds = [(b.build_id, b.status) for b in items(templates.list_builds(name, limit=1))]
    assert builds == [(second.build_id, Status.ERROR), (first.build_id, Status.READY)]
    for query in [{"tags": ["stable"]}, {"statuses": [Status.READY]}]:
        assert [b.build_id for b in items(templates.list_builds(name, **query))] == [first.build_id]
    for reference in [name, f"{name}:stable", first.template_id]:
        assert create(reference).files.read("/tmp/mark") == "one\n"
    with pytest.raises(e2b.SandboxException, match="404"):
        create(f"{name}:spare")

    assert templates.delete(name) is True
    assert templates.delete(name) is False
    assert not templates.exists(name)


def test_an_image_comes_from_a_registry_that_wants_a_password(client, create):
    templates, name = client.Template, unique("tiny")
    with pytest.raises(e2b.BuildException, match="images.example.test"):
        templates.build(templates().from_image(IMAGE, "builder", "wrong"), name)
    template = templates().from_image(IMAGE, **LOGIN).set_ready_cmd("ls /app/new")
    templates.build(template, name, **SMALL)
    assert output(create(name), "echo $FROM_IMAGE; cat new", shell=["sh", "-c"]) == "yes\nnew"


@pytest.mark.slow
def test_a_dockerfile_and_package_managers_build_a_template(client, create):
    indexes = {
        "PIP_INDEX_URL": "https://python.example.test/simple",
        "npm_config_registry": "https://npm.example.test",
    }
    template = (
        client.Template(file_context_path=CONTEXT)
        .from_dockerfile("FROM base\nCOPY app/*.html /opt/\nRUN id -un >/opt/builder\n")
        .set_envs(indexes)
        .pip_install("greeting")
        .npm_install("greeting")
        .git_clone("https://builder:made-up-password@git.example.test/acme/app.git", "app")
    )
    name = unique("packages")
    client.Template.build(template, name, **SMALL)
    sandbox = create(name)
    read = output(sandbox, "cat /opt/index.html /opt/builder app/README")
    assert read.splitlines() == ["hello from the context", "root", "hello"]
    sandbox.commands.run("python3 -m greeting && node -r greeting -e ''")


def test_shorthands_are_only_an_image_or_a_command(client):
    """The world has no public registry to build these from."""
    new, sdk = client.Template, client.e2b
    for image in ["alpine", "arch", "base", "bun", "debian", "fedora", "node", "python", "ubuntu"]:
        request = json.loads(new.to_json(getattr(new(), f"from_{image}_image")()))
        assert image in request.pop("fromImage") and request == {"steps": [], "force": False}

    template = new().from_dockerfile("FROM base").apt_install("a").bun_install("b")
    template = template.npm_install("c").pip_install("d").git_clone("https://git.example.test/e")
    lines = new.to_dockerfile(template).splitlines()[-5:]
    programs = ["apt-get", "bun", "npm", "pip", "git"]
    assert [line.split()[:2] for line in lines] == [["RUN", program] for program in programs]
    assert sdk.wait_for_timeout(1000).get_cmd() == "sleep 1"
    assert callable(sdk.default_build_logger())


def test_the_base_image_has_what_the_ready_checks_run(client, create, serving):
    sdk, sandbox = client.e2b, create(serving)
    for check, there, absent in [
        (sdk.wait_for_file, "server.py", "missing"),
        (sdk.wait_for_port, 8000, 8002),
        (sdk.wait_for_process, "python3", "missing"),
        (sdk.wait_for_url, "http://localhost:8000", "http://localhost:8002"),
    ]:
        sandbox.commands.run(f"{check(there).get_cmd()} && ! {check(absent).get_cmd()}")
