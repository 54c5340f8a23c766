import io

import e2b
import pytest
from stage import unique


def test_a_volume_holds_files_with_and_without_a_sandbox(client):
    volumes, name = client.Volume, unique("data")
    volume = volumes.create(name)
    assert volumes.get_info(volume.volume_id).name == name
    assert name in [each.name for each in volumes.list()]

    assert volume.make_dir("/a/b", force=True, mode=0o750).mode == 0o750
    assert volume.write_file("/a/b/file", "first", uid=0, gid=5).gid == 5
    assert volume.write_file("/a/b/file", io.BytesIO(b"second")).size == 6
    with pytest.raises(e2b.VolumeException, match="409"):
        volume.write_file("/a/b/file", "third", force=False)
    assert volume.update_metadata("/a/b/file", uid=1000, mode=0o600).uid == 1000
    assert [each.path for each in volume.list("/", depth=2)] == ["/a", "/a/b"]
    assert volumes.connect(volume.volume_id).read_file("/a/b/file") == "second"

    sandbox = client.Sandbox.create(volume_mounts={"/mnt/data": name})
    assert sandbox.get_info().volume_mounts == [{"name": name, "path": "/mnt/data"}]
    assert sandbox.commands.run("cd /mnt/data; ln -s a/b/file link; cat link").stdout == "second"
    sandbox.files.write("/mnt/data/guests", "from the guest")
    with pytest.raises(e2b.VolumeException, match="409"):
        volumes.destroy(volume.volume_id)
    sandbox.kill()

    assert volume.read_file("guests", format="bytes") == b"from the guest"
    assert volume.get_info("link").target == "a/b/file"
    volume.remove("/a")
    assert not volume.exists("/a")
    with pytest.raises(e2b.NotFoundException):
        volume.read_file("/a/b/file")
    assert volumes.destroy(volume.volume_id) and not volumes.destroy(volume.volume_id)
