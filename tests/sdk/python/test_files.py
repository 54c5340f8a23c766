import datetime
import hashlib
import io
import random
import urllib.parse

import e2b
import pytest
from e2b import FilesystemEventType as Event
from e2b import FileType
from stage import eventually, fetch, output

BINARY = random.Random(1).randbytes(300_000)


def test_text_is_written_read_and_replaced(sandbox, folder):
    path = f"{folder}/new/a b+c%20&ž.txt"
    written = sandbox.files.write(path, "a long first text 🙂")
    assert (written.name, written.path, written.type) == ("a b+c%20&ž.txt", path, FileType.FILE)
    assert output(sandbox, f"cat '{path}'") == "a long first text 🙂"
    for text in ["short", ""]:
        sandbox.files.write(path, text)
        assert sandbox.files.read(path) == text


def test_bytes_survive_every_way_in_and_out(client, sandbox, folder):
    files = sandbox.files
    files.write(f"{folder}/multipart", BINARY)
    files.write(f"{folder}/raw", BINARY, use_octet_stream=True)
    files.write(f"{folder}/gzip", BINARY, gzip=True)
    files.write(f"{folder}/file", io.BytesIO(BINARY))
    files.write(f"{folder}/chunks", client.source([BINARY[:7], BINARY[7:]]))
    sums = output(sandbox, "md5sum * | cut -c -32", cwd=folder).split()
    assert sums == [hashlib.md5(BINARY).hexdigest()] * 5

    assert files.read(f"{folder}/raw", format="bytes") == BINARY
    assert files.read(f"{folder}/raw", format="bytes", gzip=True) == BINARY
    assert b"".join(client.chunks(files.read(f"{folder}/raw", format="stream"))) == BINARY
    abandoned = files.read(f"{folder}/raw", format="stream")
    abandoned.aclose() if client.prefix else abandoned.close()
    assert files.exists(f"{folder}/raw")


def test_several_files_are_written_at_once(sandbox, folder):
    entries = [{"path": f"{folder}/{name}/same", "data": name} for name in ["one", "two"]]
    written = sandbox.files.write_files(entries)
    assert [info.path for info in written] == [entry["path"] for entry in entries]
    assert [sandbox.files.read(entry["path"]) for entry in entries] == ["one", "two"]


def test_relative_paths_and_ownership_follow_the_user(sandbox):
    for user, home in [(None, "/home/user"), ("root", "/root")]:
        assert sandbox.files.write("own/note", home, user=user).path == f"{home}/own/note"
        assert sandbox.files.read("own/note", user=user) == home
        for path in ["own", "own/note"]:
            assert sandbox.files.get_info(path, user=user).owner == (user or "user")


def test_an_entry_is_described(sandbox, folder):
    script = "printf 12345 >file; chmod 640 file; touch -d @1700000000 file; ln -s file link"
    sandbox.commands.run(script, cwd=folder)
    info = sandbox.files.get_info(f"{folder}/file")
    assert (info.name, info.type, info.size) == ("file", FileType.FILE, 5)
    assert (info.mode, info.permissions) == (0o640, "-rw-r-----")
    assert (info.owner, info.group, info.symlink_target) == ("user", "user", None)
    assert info.modified_time == datetime.datetime.fromtimestamp(1700000000, datetime.timezone.utc)
    link = sandbox.files.get_info(f"{folder}/link")
    assert (link.type, link.symlink_target_type) == (FileType.SYMLINK, FileType.FILE)
    assert link.symlink_target == f"{folder}/file"


def test_metadata_stays_with_a_file_until_it_is_rewritten(sandbox, folder):
    path, metadata = f"{folder}/file", {"author": "an agent", "step": "1"}
    assert sandbox.files.write(path, "x", metadata=metadata).metadata == metadata
    assert [entry.metadata for entry in sandbox.files.list(folder)] == [metadata]
    sandbox.files.write(path, "y", metadata={"step": "2"}, use_octet_stream=True)
    assert sandbox.files.get_info(path).metadata == {"step": "2"}


def test_folders_are_made_listed_moved_and_removed(sandbox, folder):
    files = sandbox.files

    def listing(**options):
        return [(e.path.removeprefix(folder), e.type) for e in files.list(folder, **options)]

    assert files.make_dir(f"{folder}/a/b") is True
    assert files.make_dir(f"{folder}/a/b") is False
    files.write(f"{folder}/a/b/c", "x")
    assert listing() == [("/a", FileType.DIR)]
    assert listing(depth=2) == [("/a", FileType.DIR), ("/a/b", FileType.DIR)]

    moved = files.rename(f"{folder}/a/b", f"{folder}/z")
    assert (moved.path, moved.type) == (f"{folder}/z", FileType.DIR)
    assert files.exists(f"{folder}/z/c") and not files.exists(f"{folder}/a/b")
    files.remove(f"{folder}/z")
    files.remove(f"{folder}/z")
    assert listing(depth=9) == [("/a", FileType.DIR)]


def test_each_fault_has_its_exception(client, sandbox, folder):
    files, missing = sandbox.files, f"{folder}/missing"
    for attempt in [
        lambda: files.read(missing),
        lambda: files.read(missing, format="stream"),
        lambda: files.get_info(missing),
        lambda: files.list(missing),
        lambda: files.rename(missing, f"{folder}/other"),
        lambda: client.watch(files, missing),
    ]:
        with pytest.raises(e2b.FileNotFoundException):
            attempt()
    for attempt in [lambda: files.read(folder), lambda: files.write(folder, "x")]:
        with pytest.raises(e2b.InvalidArgumentException):
            attempt()
    with pytest.raises(e2b.AuthenticationException):
        files.read("/etc/hostname", user="nobody-here")

    sandbox.commands.run(f"mount -t tmpfs -o size=4k,mode=777 tiny {folder}", user="root")
    with pytest.raises(e2b.NotEnoughSpaceException):
        files.write(f"{folder}/large", BINARY)


def test_a_watch_reports_each_kind_of_change(client, sandbox, folder):
    handle, events = client.watch(sandbox.files, folder)
    script = "echo x >a; chmod 600 a; mv a b; mkdir sub; touch sub/unseen; rm b"
    sandbox.commands.run(script, cwd=folder)
    eventually(lambda: ("b", Event.REMOVE) in [(event.name, event.type) for event in events()])
    seen = {(event.name, event.type) for event in events()}
    assert {("a", kind) for kind in [Event.CREATE, Event.WRITE, Event.CHMOD, Event.RENAME]} <= seen
    assert {name for name, _ in seen} == {"a", "b", "sub"}
    handle.stop()


def test_a_recursive_watch_describes_what_changed(client, sandbox, folder):
    sandbox.files.make_dir(f"{folder}/sub")
    options = {"recursive": True, "include_entry": True, "allow_network_mounts": True}
    handle, events = client.watch(sandbox.files, folder, **options)
    sandbox.files.write(f"{folder}/sub/deep", "x")
    event = eventually(lambda: [e for e in events() if e.name == "sub/deep"])[0]
    assert (event.entry.path, event.entry.type) == (f"{folder}/sub/deep", FileType.FILE)
    handle.stop()


def test_signed_urls_move_one_file_with_no_other_credential(client, sandbox, folder):
    path = f"{folder}/a b.txt"
    form = (
        b'--edge\r\nContent-Disposition: form-data; name="file"; filename="ignored"\r\n\r\n'
        b"by link\r\n--edge--\r\n"
    )
    kind = {"Content-Type": "multipart/form-data; boundary=edge"}
    assert (
        fetch(sandbox.upload_url(path, use_signature_expiration=600), "POST", form, kind)[0] == 200
    )
    link = sandbox.download_url(path)
    assert fetch(link) == (200, b"by link")
    assert fetch(sandbox.download_url(path, "root", 600)) == (200, b"by link")

    expired = fetch(sandbox.download_url(path, use_signature_expiration=-60))
    assert expired[0] == 401 and b"expired" in expired[1]
    assert fetch(link.replace("b.txt", "c.txt"))[0] == 401
    assert fetch(link + "&username=root")[0] == 401
    assert fetch(link, "POST", form, kind)[0] == 401
    foreign = client.e2b.get_signature(path, "read", None, "another token")["signature"]
    query = urllib.parse.urlencode({"path": path, "signature": foreign})
    assert fetch(f"{link.split('?')[0]}?{query}")[0] == 401
