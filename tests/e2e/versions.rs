//! Snapshots, rollbacks and forks, and how long versions are kept.

use std::collections::BTreeSet;
use std::time::Duration;

use postern_harness::World;
use serde_json::Value;

use crate::support::{Counter, Gateway, Run, assert_contains, wait_until};

const CELLS: &str = include_str!("fixtures/cells.py");
const SIZE: usize = 4 << 20;
const PLACES: [&str; 2] = ["memory", "disk"];

/// Linux begins to report free pages after two seconds.
const REPORTING: Duration = Duration::from_millis(2500);

/// What the `cells` server should hold.
#[derive(Clone)]
struct Content {
    /// For each of `PLACES`.
    cells: [Vec<u8>; 2],
    ballast: Option<u8>,
}

struct Model {
    id: String,
    door: Counter,
    content: Content,
    snapshots: Vec<(String, Content)>,
}

impl Model {
    fn new(gateway: &Gateway, id: String, content: Content) -> Model {
        Model {
            door: Counter::of(gateway, &id),
            id,
            content,
            snapshots: Vec::new(),
        }
    }

    fn ask(&self, gateway: &Gateway, path: &str) -> String {
        gateway.get(&self.door.host, path, &self.door.header()).body
    }

    fn write(&mut self, gateway: &Gateway, random: &mut fastrand::Rng) {
        for (place, content) in PLACES.iter().zip(&mut self.content.cells) {
            let offset = random.usize(..SIZE);
            let length = random.usize(..SIZE / 4).min(SIZE - offset);
            // Zeros are stored as holes, which must still hide what lies beneath.
            let byte = random.u8(..) * u8::from(random.u8(..4) > 0);
            content[offset..][..length].fill(byte);
            let path = format!("/{place}/{offset}/{length}/{byte}");
            assert_eq!(
                gateway
                    .get(&self.door.host, &path, &self.door.header())
                    .body,
                "written"
            );
        }
    }

    /// The guest has too little memory to take other pages than those that it has freed.
    fn free_or_reuse(&mut self, gateway: &Gateway, random: &mut fastrand::Rng) {
        let byte = random.u8(..) * u8::from(random.bool());
        self.content.ballast = self.content.ballast.is_none().then_some(byte);
        let path = self.content.ballast.map(|byte| format!("/ballast/{byte}"));
        assert_eq!(
            self.ask(gateway, path.as_deref().unwrap_or("/ballast")),
            "written"
        );
        if path.is_none() {
            std::thread::sleep(REPORTING);
        }
    }

    fn hashes(&self) -> String {
        let [memory, disk] = self.content.cells.each_ref().map(|it| crc32fast::hash(it));
        format!("{memory} {disk} {:?}", self.content.ballast.as_slice())
    }
}

#[test]
fn random_histories_give_the_expected_hashes() {
    follow_a_random_history("4G", Model::write);
}

#[test]
#[ignore = "slow: make test-full"]
fn histories_that_free_and_reuse_memory_and_files_give_them_too() {
    follow_a_random_history("256M", |model, gateway, random| {
        model.write(gateway, random);
        model.free_or_reuse(gateway, random);
    });
}

fn follow_a_random_history(memory: &str, change: fn(&mut Model, &Gateway, &mut fastrand::Rng)) {
    const STEPS: [&str; 6] = ["freeze", "freeze", "wake", "snapshot", "fork", "rollback"];
    let seed = std::env::var("POSTERN_TEST_SEED").map_or(5, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let world = World::start().unwrap();
    let gateway = Gateway::start_with(&world, &["--keep-versions", "2"]);
    let id = gateway.run(&format!("create --memory {memory}"));
    gateway.detach(&id, &["python3", "-c", CELLS]);
    let content = Content {
        cells: PLACES.map(|_| vec![0; SIZE]),
        ballast: None,
    };
    let mut models = vec![Model::new(&gateway, id, content)];
    wait_until("the server listens", || {
        models[0].ask(&gateway, "/") == models[0].hashes()
    });

    let mut steps = STEPS.repeat(6);
    random.shuffle(&mut steps);
    for (number, step) in steps.into_iter().enumerate() {
        let chosen = random.usize(..models.len());
        let model = &mut models[chosen];
        let id = model.id.clone();
        // Otherwise the step may find it frozen.
        if random.u8(..4) > 0 {
            change(model, &gateway, &mut random);
        }
        let older = random.choice(&model.snapshots).cloned();
        match (step, older) {
            ("rollback", Some((version, content))) => {
                gateway.run(&format!("rollback {id} {version}"));
                model.content = content;
            }
            ("snapshot" | "rollback", _) => {
                let version = gateway.run(&format!("snapshot {id}"));
                model.snapshots.push((version, model.content.clone()));
            }
            ("fork", older) => {
                let (flag, content) = match older.filter(|_| random.bool()) {
                    Some((version, content)) => (format!(" --version {version}"), content),
                    None => (String::new(), model.content.clone()),
                };
                let child = gateway.run(&format!("fork {id}{flag}"));
                change(model, &gateway, &mut random);
                models.push(Model::new(&gateway, child, content));
            }
            _ => drop(gateway.run(&format!("{step} {id}"))),
        }
        if models.len() > 3 {
            let ended = models.swap_remove(random.usize(..3));
            gateway.run(&format!("kill {}", ended.id));
        }
        for model in models.iter().filter(|_| random.u8(..3) == 0) {
            assert_eq!(
                model.ask(&gateway, "/"),
                model.hashes(),
                "seed {seed}, step {number}: {step}"
            );
        }
    }
    for mut model in models {
        assert_eq!(model.ask(&gateway, "/"), model.hashes(), "seed {seed}");
        for (version, content) in std::mem::take(&mut model.snapshots) {
            gateway.run(&format!("rollback {} {version}", model.id));
            model.content = content;
            assert_eq!(model.ask(&gateway, "/"), model.hashes(), "seed {seed}");
        }
        gateway.run(&format!("kill {}", model.id));
    }
    wait_until("only the template is left", || {
        gateway.entries("versions").len() == 2
    });
}

#[test]
fn a_version_holds_only_what_changed() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name box --memory 4G");
    gateway
        .shell("box", "head -c 10M /dev/urandom >/dev/shm/touched")
        .succeed();
    let mib_changed = || {
        gateway.run("freeze box");
        gateway.versions("box")[0]["changed_bytes"]
            .as_f64()
            .unwrap()
            / f64::from(1 << 20)
    };
    let first = mib_changed();
    gateway.run("wake box");
    let second = mib_changed();
    println!("touching 10 MiB gave {first:.1} MiB, and touching nothing {second:.1} MiB");
    assert!(
        (10.0..40.0).contains(&first) && second < 10.0,
        "{first}, {second}"
    );
}

#[test]
fn forks_go_on_from_their_source_as_machines_of_their_own() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let source = gateway.run("create --name source --env KEPT=yes");
    let counter = Counter::start(&gateway, "source");
    assert_eq!(counter.count(&gateway, 1), [1]);
    gateway.refuses("fork source -n 101", "1 to 100");
    gateway.refuses("fork source -n 2 --name twin", "use a label");
    gateway.refuses("fork source --version missing", "missing");

    let children = gateway.run("fork source -n 8 --label brood=1");
    let mut unique = BTreeSet::new();
    for child in children.lines() {
        let own = Counter::of(&gateway, child);
        assert_eq!(gateway.get(&own.host, "/", &counter.header()).status, 403);
        assert_eq!(own.count(&gateway, 1), [2]);
        let script = "echo $KEPT $(uname -n) $(cat /proc/sys/kernel/random/uuid)";
        let facts = gateway.shell(child, script).succeed();
        let random = facts.strip_prefix(&format!("yes {child} ")).expect(&facts);
        unique.extend([random.to_owned(), own.token]);
    }
    assert_eq!(unique.len(), 16);
    assert_eq!(counter.count(&gateway, 1), [2]);

    gateway.run(&format!("kill {source}"));
    let child = children.lines().next().unwrap();
    gateway.run(&format!("freeze {child}"));
    assert_eq!(Counter::of(&gateway, child).count(&gateway, 1), [3]);
    gateway.run("kill --label brood=1");
    wait_until("only the template is left", || {
        gateway.entries("versions").len() == 2
    });
}

#[test]
fn rollback_reset_and_named_snapshots() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name box");
    let counter = Counter::start(&gateway, "box");
    gateway.shell("box", "echo early >file").succeed();
    let early = gateway.run("snapshot box --name warm");
    let disk = gateway.run("snapshot box --disk-only");
    gateway.shell("box", "echo late >file").succeed();
    // These leave connections to the guest in the front door's pool.
    assert_eq!(counter.count(&gateway, 5), [1, 2, 3, 4, 5]);

    gateway.run(&format!("rollback box {early}"));
    assert_eq!(counter.count(&gateway, 2), [1, 2]);
    assert_eq!(gateway.run("exec box -- cat file"), "early");
    gateway.refuses(
        &format!("versions box --rm {early}"),
        "roll back or freeze first",
    );
    let undone = gateway.versions("box")[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    gateway.run(&format!("rollback box {undone}"));
    assert_eq!(counter.count(&gateway, 1), [6]);

    gateway.shell("box", "echo unsynced >>file").succeed();
    gateway.run("reset box");
    let state = "cat file; pgrep -c python3 || true";
    assert_eq!(gateway.shell("box", state).succeed(), "late\nunsynced\n0");
    gateway.run(&format!("rollback box {disk}"));
    assert_eq!(gateway.shell("box", state).succeed(), "early\n0");

    gateway.run("kill box");
    gateway.run("create --name heir --template warm");
    assert_eq!(Counter::of(&gateway, "heir").count(&gateway, 1), [1]);
    gateway.refuses(&format!("rollback heir {undone}"), "postern versions");
}

#[test]
fn old_versions_and_old_memory_are_let_go() {
    let world = World::start().unwrap();
    let flags = ["--keep-versions", "2", "--memory-expiry", "3s"];
    let gateway = Gateway::start_with(&world, &flags);
    gateway.run("create --name box --snapshot-every 2s");
    gateway.detach("box", &["sleep", "600"]);
    let asked_for = gateway.run("snapshot box");
    let is_periodic = |version: &Value| version["kind"] == "periodic";
    let mut seen = BTreeSet::new();
    wait_until("three periodic versions were made", || {
        let periodic = gateway.versions("box").into_iter().filter(is_periodic);
        seen.extend(periodic.map(|version| version["id"].to_string()));
        seen.len() >= 3
    });
    gateway.shell("box", "echo unsynced >file").succeed();
    gateway.run("freeze box");
    let kept = gateway.versions("box");
    assert_eq!((kept.len(), kept[2]["id"].as_str()), (3, Some(&*asked_for)));

    wait_until("only the snapshot has memory", || {
        let versions = gateway.versions("box");
        versions
            .iter()
            .all(|it| it["memory"] == (it["id"] == *asked_for))
    });
    wait_until("it is stopped", || gateway.state("box") == "stopped");
    let state = gateway
        .shell("box", "cat file; pgrep -c sleep || true")
        .succeed();
    assert_eq!(state, "unsynced\n0");
}

#[test]
fn versions_expire_by_age_and_an_init_that_exits_stops_the_sandbox() {
    let world = World::start().unwrap();
    let gateway = Gateway::start_with(&world, &["--keep-for", "2s"]);
    gateway.run("create --name box");
    gateway.run("freeze box");
    gateway.detach(
        "box",
        &["sh", "-c", "echo unsynced >file; sleep 1; sudo kill 1"],
    );
    wait_until("it stops", || gateway.state("box") == "stopped");
    wait_until("the freeze expires", || gateway.versions("box").len() == 1);
    assert_eq!(gateway.run("exec box -- cat file"), "unsynced");
}

#[test]
fn a_host_without_room_refuses_new_work() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.run("create --name box");
    gateway.stop();
    for flag in ["--reserve-memory", "--reserve-disk"] {
        let mut up = gateway.up_command();
        up.args([flag, "900000G"]);
        gateway.up_as(up);
        for line in ["create", "wake box", "fork box -n 3"] {
            gateway.refuses(line, flag);
        }
        let refused = gateway.api("POST", "/sandboxes", "{}");
        assert_eq!(refused.status, 503);
        assert_contains(&refused.body, "in reserve");
        assert_eq!(
            gateway.run("ls").lines().count(),
            2,
            "a header and the one sandbox"
        );
        gateway.stop();
    }
    gateway.up();
    gateway.run("exec box -- true");
}
