use std::process::Command;
use std::sync::mpsc;
use std::thread;

use super::tool::Tool;
use super::*;

const LINK: &str = "base";
const LOCK: &str = "base.lock";

fn prepared() -> BaseImage {
    let cache = std::env::var_os("POSTERN_CACHE").unwrap_or_else(|| "/var/cache/postern".into());
    BaseImage::cached(cache.as_ref()).expect("no base image; run `sudo postern prepare`")
}

/// The output of a debugfs command on the prepared disk, which it opens read-only.
fn debugfs(command: &str) -> String {
    let mut debugfs = Command::new("/sbin/debugfs");
    let output = debugfs.args(["-R", command]).arg(prepared().disk).output();
    let output = output.unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}

/// Stands in for the build, where only the cache's handling is under test.
fn empty_files(into: &Path, id: &str) -> Result<String, ImageError> {
    for name in [DISK, VMLINUX, VMLINUZ, MODULES, BOOT_MODULES] {
        fs::write(into.join(name), "").unwrap();
    }
    Ok(id.into())
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let name = |entry: io::Result<fs::DirEntry>| entry.unwrap().file_name().display().to_string();
    let mut names: Vec<_> = entries.map(name).collect();
    names.sort();
    names
}

#[test]
fn a_second_builder_waits_and_takes_the_first_ones_image() {
    let cache = tempfile::tempdir().unwrap();
    let cache = cache.path();
    let (says, said) = mpsc::channel();
    thread::scope(|scope| {
        let mut second = None;
        let first = BASE_ENTRY.fill(cache, &|_| {}, |_, into| {
            second = Some(scope.spawn(move || {
                let progress = |line: &str| says.send(line.to_owned()).unwrap();
                BASE_ENTRY.fill(cache, &progress, |_, into| empty_files(into, "second"))
            }));
            assert!(said.recv().unwrap().starts_with("Waiting"));
            let id = empty_files(into, "first");
            assert_eq!(BaseImage::cached(cache), None);
            id
        });
        assert_eq!(second.unwrap().join().unwrap().unwrap(), first.unwrap());
    });
}

#[test]
fn a_failed_build_leaves_nothing_and_clears_up_after_a_killed_one() {
    let cache = tempfile::tempdir().unwrap();
    fs::create_dir_all(cache.path().join("base.partial").join("image/left-over")).unwrap();
    let failed = BASE_ENTRY.fill(cache.path(), &|_| {}, |_, into| {
        assert!(names_in(into).is_empty());
        empty_files(into, "half")?;
        Err(ImageError::Kernel("broken".into()))
    });
    assert!(matches!(failed, Err(ImageError::Kernel(_))));
    assert_eq!(names_in(cache.path()), [LOCK]);
}

#[test]
fn an_outdated_or_incomplete_image_is_replaced() {
    let cache = tempfile::tempdir().unwrap();
    let cache = cache.path();
    let fill = |id| {
        BASE_ENTRY
            .fill(cache, &|_| {}, |_, into| empty_files(into, id))
            .unwrap()
    };
    fill("a");
    assert_eq!(fill("b").id, "a");
    let outdated = r#"{"version": 0, "id": "a"}"#;
    fs::write(cache.join(LINK).join("image.json"), outdated).unwrap();
    let image = fill("c");
    assert_eq!(image.id, "c");
    fs::remove_file(image.folder.join(DISK)).unwrap();
    assert_eq!(Some(fill("d")), BASE_ENTRY.look(cache));
    assert_eq!(names_in(cache), [LINK, "base-d", LOCK]);
}

#[test]
fn an_image_is_replaced_with_the_one_that_it_was_made_from() {
    let cache = tempfile::tempdir().unwrap();
    let cache = cache.path();
    let fill = |base, id| {
        let cache_entry = CacheEntry {
            name: "derived",
            made_from: Some(base),
            ..BASE_ENTRY
        };
        cache_entry
            .fill(cache, &|_| {}, |_, into| empty_files(into, id))
            .unwrap()
            .id
    };
    BASE_ENTRY
        .fill(cache, &|_| {}, |_, into| empty_files(into, "old"))
        .unwrap();
    assert_eq!(
        [fill("old", "a"), fill("old", "b"), fill("new", "c")],
        ["a", "a", "c"]
    );
    assert_eq!(
        names_in(cache),
        [
            LINK,
            "base-old",
            LOCK,
            "derived",
            "derived-c",
            "derived.lock"
        ]
    );
}

#[test]
fn a_disk_is_extracted_with_its_modes_owners_links_and_times() {
    let folder = tempfile::tempdir().unwrap();
    let [tree, disk, copy] = ["tree", "disk", "a copy"].map(|name| folder.path().join(name));
    let shell = |folder: &Path, script| {
        fs::create_dir_all(folder).unwrap();
        let ran = Command::new("sh")
            .args(["-ec", script])
            .current_dir(folder)
            .output()
            .unwrap();
        assert!(ran.status.success(), "{ran:?}");
        String::from_utf8(ran.stdout).unwrap()
    };
    shell(
        &tree,
        "mkdir -m 1777 tmp; mkdir -p 'a b/c'; echo x >'a b/c/su'; chown 7:8 'a b/c/su'
        chmod 4750 'a b/c/su'; ln 'a b/c/su' tmp/again; touch -d @86400 tmp/again; ln -s /etc link",
    );
    write_disk(&tree, &disk, 16 << 20).unwrap();
    extract::extract(&disk, &copy).unwrap();
    let list =
        r"find . -mindepth 1 -printf '%p %M %U:%G %l\n' -type f -printf '%p %n %s %Ts\n' | sort";
    assert_eq!(shell(&copy, list), shell(&tree, list));
    assert!(extract::extract(&tree.join("tmp/again"), &folder.path().join("none")).is_err());
}

#[test]
fn a_failing_tool_is_quoted() {
    let tool = Tool::new("sh").args(["-c", r"seq 100; printf 'E: no\033 room\n' >&2; exit 3"]);
    let message = tool
        .run("counting", "\nMake room.")
        .unwrap_err()
        .to_string();
    assert!(message.starts_with("counting failed (exit status: 3)"));
    assert!(message.ends_with("    100\n    E: no  room\nMake room."));
    assert!(message.lines().count() < 20, "{message}");
}

#[test]
fn a_tools_mounts_and_processes_end_with_it() {
    let folder = tempfile::tempdir().unwrap();
    // `run` reads the output to its end, so it would wait for a `sleep` that survived.
    let script = r#"mount -t tmpfs none "$0" && touch "$0/mounted" || exit
        (sleep 60; umount "$0"; touch "$0/survived") &"#;
    let tool = Tool::new("sh").args(["-c", script]).args([folder.path()]);
    tool.run("mounting", "").unwrap();
    assert!(names_in(folder.path()).is_empty());
}

#[test]
fn the_elf_kernel_comes_out_of_the_bz_image_or_an_error_does() {
    let image = prepared();
    let bz_image = fs::read(image.vmlinuz).unwrap();
    assert!(kernel::extract_elf(&bz_image).unwrap() == fs::read(image.vmlinux).unwrap());
    for length in [0, 0x204, 0x24a, 0x1000, bz_image.len() / 2] {
        let result = kernel::extract_elf(&bz_image[..length]);
        assert!(matches!(result, Err(ImageError::Kernel(_))), "{length}");
    }
}

#[test]
fn the_initramfs_is_reproducible_and_holds_a_static_agent() {
    let archive = prepared().initramfs().unwrap();
    assert!(archive == prepared().initramfs().unwrap());

    let mut files = Vec::new();
    let mut at = 0;
    while at < archive.len() {
        let text = |start: usize, length| str::from_utf8(&archive[at + start..][..length]).unwrap();
        let field = |index: usize| usize::from_str_radix(text(6 + 8 * index, 8), 16).unwrap();
        assert_eq!(text(0, 6), "070701");
        let start = (at + 110 + field(11)).next_multiple_of(4);
        files.push((text(110, field(11) - 1), &archive[start..][..field(6)]));
        at = (start + field(6)).next_multiple_of(4);
    }
    let place = |end| files.iter().position(|(name, _)| name.ends_with(end));
    assert!(place("-net_failover.ko").unwrap() < place("-virtio_net.ko").unwrap());
    assert!(place("-virtio_blk.ko").is_some() && place("-tcp_diag.ko").is_some());
    assert_eq!(place("TRAILER!!!"), Some(files.len() - 1));

    // In an empty root there is no loader or library to lean on.
    let root = tempfile::tempdir().unwrap();
    let agent = files[place("init").unwrap()].1;
    fs::write(root.path().join("agent"), agent).unwrap();
    let script = r#"install "$0/agent" "$0/init" && chroot "$0" /init; exit"#;
    let tool = Tool::new("sh").args(["-c", script]).args([root.path()]);
    let refusal = tool.run("the agent", "").unwrap_err().to_string();
    assert!(refusal.contains("only runs as PID 1"), "{refusal}");
}

#[test]
fn the_disk_says_nothing_of_the_build_host() {
    for name in ["resolv.conf", "hostname", "machine-id", "apt/apt.conf"] {
        let answer = debugfs(&format!("stat /etc/{name}"));
        assert!(answer.contains("File not found"), "{name}: {answer}");
    }
    assert!(!debugfs("ls /etc/apt/apt.conf.d").contains("proxy"));
    assert!(debugfs("cat /etc/passwd").contains("user:x:1000:1000:"));
}
