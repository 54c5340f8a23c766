//! Backups that outlive their host.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use postern_common::names::SandboxId;
use postern_harness::{Postgres, World, body};
use postern_store::MasterKey;
use postern_versions::Layer;
use postern_versions::backup::{Backups, Location};
use postern_vmm_worker::WorkerKind;
use serde_json::Value;

use crate::support::{
    Counter, Disk, Gateway, Run, Site, assert_contains, make_bucket, start_s3, use_s3, wait_until,
};

const SECRET: &str = "made-up-key-b71e03c9";
const VARIABLE: &str = "made-up-value-90d2";

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let expand = |path: PathBuf| {
        if path.is_dir() {
            files_under(&path)
        } else {
            vec![path]
        }
    };
    paths.flat_map(expand).collect()
}

fn contents_of(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let files = files_under(folder).into_iter().filter(|it| it.is_file());
    let read = |path: PathBuf| (path.clone(), fs::read(path).unwrap());
    files.map(read).collect()
}

/// `up --check` finds it too.
#[track_caller]
fn assert_start_is_refused(up: impl Fn() -> Command, reason: &str) {
    for flags in [&[][..], &["--check"]] {
        let mut started = up().args(flags).start();
        wait_until("the gateway gives up", || {
            assert!(!started.stderr_so_far().contains("Worker"), "it started");
            !started.is_running()
        });
        assert_contains(&started.finish().expect_code(1).stderr, reason);
    }
}

/// Returns the last backup and the master key. `prepare` adds the backup store to `postern up`.
fn survive_the_loss_of_the_home(
    gateway: &mut Gateway,
    prepare: impl Fn(&mut Command),
) -> (String, String) {
    let up = |gateway: &mut Gateway, master_key: &str| {
        let mut up = gateway.up_command();
        prepare(up.env("POSTERN_MASTER_KEY", master_key));
        gateway.up_as(up);
    };
    up(gateway, "");
    gateway.write("policy.yaml", "allow: [api.example.test]");
    gateway.run(&format!(
        "create --name box --policy policy.yaml --label team=a --env TOKEN={VARIABLE}"
    ));
    let counter = Counter::start(gateway, "box");
    assert_eq!(counter.count(gateway, 1), [1]);
    gateway.refuses("backup box", "postern master-key export");
    let master_key = gateway.run("master-key export");
    let first_backup = gateway.run("backup box");
    assert_eq!(counter.count(gateway, 1), [2]);
    gateway.shell("box", "echo kept >file").succeed();
    let backup = gateway.run("backup box");

    gateway.stop();
    // The home is lost piece by piece.
    for (name, reason) in [
        ("postern.db", "old copy"),
        ("home.id", "home.id is missing"),
    ] {
        fs::remove_file(gateway.home().join(name)).unwrap();
        let checked = gateway.up_command().arg("--check").finish();
        assert_contains(&checked.expect_code(1).stderr, reason);
    }
    fs::remove_dir_all(gateway.home()).unwrap();
    up(gateway, "");
    gateway.refuses(&format!("restore {backup}"), "another master key");
    assert_contains(&gateway.run("backups"), "unreadable");
    gateway.stop();
    fs::remove_dir_all(gateway.home()).unwrap();
    up(gateway, &master_key);
    let listed: Value = serde_json::from_str(&gateway.run("backups --json")).unwrap();
    let [second, first] = [0, 1].map(|index| listed[index]["uploaded_bytes"].as_u64().unwrap());
    println!("the first backup uploaded {first} bytes, and the second {second}");
    assert!(second < first / 20, "{listed}");
    gateway.run(&format!("backups rm {first_backup}"));
    assert_contains(
        &gateway.run("audit"),
        &format!("DELETE /backups/{first_backup}"),
    );
    assert_contains(&gateway.output(), &format!("removed backup {first_backup}"));
    gateway.run(&format!("restore {backup}"));
    let restored = Counter::of(gateway, "box");
    assert_ne!(restored.token, counter.token);
    assert_eq!(restored.count(gateway, 1), [3]);
    assert_eq!(gateway.run("exec box -- cat file"), "kept");
    assert!(
        gateway
            .run("policy show --sandbox box")
            .contains("api.example.test")
    );
    assert!(gateway.run("ls --label team=a").contains("box"));
    (backup, master_key)
}

/// It is encrypted, needs the master key to be kept elsewhere, and can be removed.
#[test]
fn a_backup_in_a_folder_survives_the_home() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    let store = gateway.path("store");
    fs::create_dir(&store).unwrap();
    let url = format!("file://{}", store.display());
    let (backup, master_key) = survive_the_loss_of_the_home(&mut gateway, |up| {
        up.arg(format!("--backup-store={url}"));
    });
    let mut grep = Command::new("grep");
    grep.args(["-rlF", VARIABLE]).arg(&store);
    grep.finish().expect_code(1);
    gateway.refuses("restore missing", "postern backups");

    // The same backup, as the other worker would have labelled it.
    let other = match crate::support::worker().as_str() {
        "kvm" => WorkerKind::Emulated,
        _ => WorkerKind::Kvm,
    };
    let master_key = MasterKey::from_hex(&master_key).unwrap();
    let backups = Backups::new(Location::parse(&url, &[]).unwrap(), &master_key, || true);
    let foreign = world.run(async {
        let opened = backups.open(&backup).await.unwrap();
        let mut sandbox: Value = serde_json::from_str(opened.sandbox.get()).unwrap();
        let mut layers: Vec<Layer> = serde_json::from_value(sandbox["layers"].take()).unwrap();
        for layer in &mut layers {
            layer.worker = layer.worker.map(|_| other);
        }
        sandbox["layers"] = serde_json::to_value(&layers).unwrap();
        let sandbox = serde_json::value::to_raw_value(&sandbox).unwrap();
        // The store has every layer, so none is read.
        let layers = Vec::from_iter(layers.iter().map(|layer| (layer, Path::new("unread"))));
        let source = SandboxId::from_raw("foreign");
        backups.save(&source, sandbox, &layers).await.unwrap().id
    });
    let restore = format!("restore {foreign}");
    gateway.refuses(&restore, &format!("saved by the {other} worker"));
    gateway.run(&format!("{restore} --disk-only --name cold"));
    let state = gateway
        .shell("cold", "cat file; pgrep -c python3 || true")
        .succeed();
    assert_eq!(state, "kept\n0");

    let damaged = world.run(async {
        let sandbox = serde_json::value::to_raw_value("no sandbox").unwrap();
        let source = SandboxId::from_raw("damaged");
        backups.save(&source, sandbox, &[]).await.unwrap().id
    });
    assert_contains(&gateway.run("backups --json"), "sandbox is damaged");
    gateway.run(&format!("backups rm {damaged}"));

    gateway.run("kill box cold");
    wait_until("their layers are gone", || {
        gateway.entries("versions").is_empty()
    });
    let repository = store.join("encrypted").join(master_key.id());
    for chunk in files_under(&repository.join("chunks")) {
        fs::write(chunk, "rot").unwrap();
    }
    gateway.refuses(&format!("restore {backup}"), "damaged");
    assert!(gateway.entries("versions").is_empty());

    fs::write(repository.join(format!("backups/{foreign}.json")), "rot").unwrap();
    assert_contains(&gateway.run("backups"), &backup);
    let removed = gateway.attempt(&format!("backups rm {backup}"));
    assert_contains(&removed.expect_code(0).stderr, &foreign);
    gateway.run(&format!("backups rm {foreign}"));
    assert_eq!(files_under(&repository), [] as [PathBuf; 0]);
}

#[test]
#[ignore = "slow: make test-full"]
fn a_backup_in_s3_survives_the_home() {
    let world = World::start().unwrap();
    let _s3 = start_s3(&world, SECRET);
    make_bucket(&world, SECRET, "backups");
    let mut gateway = Gateway::stopped(&world, &[]);
    let up = || {
        let mut up = gateway.up_command();
        use_s3(&world, &mut up, SECRET, "mistyped");
        up
    };
    assert_start_is_refused(up, "does not exist");
    let (backup, _) = survive_the_loss_of_the_home(&mut gateway, |up| {
        use_s3(&world, up, SECRET, "backups/postern");
    });
    let removal = gateway.api("DELETE", &format!("/backups/{backup}"), "");
    let removal: Value = serde_json::from_str(&removal.body).unwrap();
    assert!(
        removal["freedBytes"].as_u64().unwrap() > 50 << 20,
        "{removal}"
    );
    assert_eq!(gateway.run("backups --json"), "[]");
}

#[test]
fn a_store_that_is_missing_or_unmounted_is_refused_and_never_written() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    let store = gateway.path("share");
    let up = |gateway: &Gateway| {
        let mut up = gateway.up_command();
        up.arg(format!("--backup-store=file://{}", store.display()));
        up
    };
    assert_start_is_refused(|| up(&gateway), "mount its share");
    assert!(!store.exists() && !gateway.home().exists());

    let share = Disk::mount(&store, 8);
    gateway.up_as(up(&gateway));
    gateway.run("backups prune");
    up(&gateway).arg("--check").succeed();
    drop(share);
    for line in ["backups", "backups prune", "restore any"] {
        gateway.refuses(line, "mount its share");
    }
    gateway.stop();
    assert_start_is_refused(|| up(&gateway), "backup-stores.json");
    assert_eq!(fs::read_dir(&store).unwrap().count(), 0);

    fs::remove_file(gateway.home().join("backup-stores.json")).unwrap();
    gateway.up_as(up(&gateway));
    gateway.run("backups prune");
}

/// The server answers as S3 does for an empty bucket in another region than the default.
#[test]
fn a_buckets_region_is_found_and_a_stalled_request_is_retried() {
    const SCOPE: &str = "/eu-north-1/s3/aws4_request";
    const DELETED: &str = "<DeleteResult><Deleted><Key>any</Key></Deleted></DeleteResult>";
    let world = World::start().unwrap();
    let has_stalled = AtomicBool::new(false);
    let server = world.https("s3.example.test").serve(move |request| {
        let signature = request.headers().get("authorization");
        let is_signed = signature.is_some_and(|it| it.to_str().unwrap().contains(SCOPE));
        let query = request.uri().query().unwrap_or_default();
        let (status, text) = match query {
            _ if !is_signed => (301, "<Error><Code>PermanentRedirect</Code></Error>"),
            "delete" => (200, DELETED),
            _ => (200, "<ListBucketResult></ListBucketResult>"),
        };
        // object_store by itself never repeats this request.
        let stalls = query == "delete" && !has_stalled.swap(true, Ordering::Relaxed);
        let answer = http::Response::builder()
            .status(status)
            .header("x-amz-bucket-region", "eu-north-1")
            .header("etag", "\"0\"");
        async move {
            if stalls {
                std::future::pending::<()>().await;
            }
            answer.body(body::full(text)).unwrap()
        }
    });
    let server = server.unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    let mut up = gateway.up_command();
    use_s3(&world, &mut up, SECRET, "backups");
    up.env_remove("AWS_REGION").env_remove("AWS_DEFAULT_REGION");
    gateway.up_as(up);
    assert_eq!(gateway.run("backups --json"), "[]");
    gateway.run("backups prune");
    let requests = server.requests();
    let deletes = requests
        .iter()
        .filter(|it| it.uri.query() == Some("delete"));
    assert_eq!(deletes.count(), 2);
}

#[test]
fn a_start_that_is_refused_for_a_missing_master_key_writes_nothing() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.set_secret("kept", "a.example.test", "made-up");
    gateway.stop();
    let home = gateway.home();
    let file = home.join("master.key");
    let master_key = fs::read_to_string(&file).unwrap();
    for name in ["master.key", "admin.key", "ca/authority.pem"] {
        fs::remove_file(home.join(name)).unwrap();
    }
    let refuse = |gateway: &Gateway| {
        let before = contents_of(&home);
        let refused = gateway.up_command().finish().expect_code(1);
        assert!(contents_of(&home) == before, "the home has changed");
        assert_contains(&refused.stderr, "POSTERN_MASTER_KEY");
        assert_start_is_refused(|| gateway.up_command(), "master.key is missing");
    };
    refuse(&gateway);
    gateway.refuses("master-key export", "there is no");
    fs::write(&file, "").unwrap();
    refuse(&gateway);

    // A file that the variable has replaced is not handed out as the key.
    fs::write(&file, "0".repeat(64)).unwrap();
    assert_start_is_refused(|| gateway.up_command(), "not the one");
    let mut up = gateway.up_command();
    up.env("POSTERN_MASTER_KEY", &master_key);
    gateway.up_as(up);
    assert_contains(&gateway.run("secret ls"), "kept");
    gateway.refuses("master-key export", "not the key");
    fs::write(&file, &master_key).unwrap();
    assert_eq!(gateway.run("master-key export"), master_key.trim());
}

/// The gateway then keeps its SQLite file to itself.
#[test]
fn the_check_before_an_upgrade_passes_on_a_full_disk() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::stopped(&world, &[]);
    let disk = Disk::mount(&gateway.home(), 256);
    gateway.up();
    gateway.stop();
    disk.fill();
    gateway.up_command().arg("--check").succeed();
    gateway.up();
    gateway.up_command().arg("--check").succeed();
}

#[test]
fn a_home_that_postgresql_refuses_gets_no_key_and_no_id() {
    let world = World::start().unwrap();
    let _server = Postgres::start(world.internet(), None).unwrap();
    let url = format!(
        "postgres://postgres:{}@{}/postgres?sslmode=disable",
        Postgres::PASSWORD,
        Site::DATABASE
    );
    let mut first = Gateway::stopped(&world, &["--database", &url]);
    first.up_command().arg("--check").succeed();
    first.up();
    first.up_command().arg("--check").succeed();
    first.stop();

    let second = Gateway::stopped(&world, &["--database", &url]);
    assert_start_is_refused(|| second.up_command(), "master.key is missing");
    let master_key = fs::read_to_string(first.home().join("master.key")).unwrap();
    let up = || {
        let mut up = second.up_command();
        up.env("POSTERN_MASTER_KEY", &master_key);
        up
    };
    assert_start_is_refused(up, "another POSTERN_HOME");
    assert!(!second.home().exists());
}
