//! What a cluster costs: the extra hop, queries, and each node's copy of the rows. Needs root.

use std::io::Write;
use std::process::Command;
use std::time::Duration;

use postern_harness::World;
use postern_harness::bench::{measure, peers, stored, wrk};
use postern_harness::support;
use postern_store::{Holder, MasterKey, Store, VersionRow};

use measure::{Target, interleave, is_wanted, report, time};
use support::{Counter, Gateway, Guarded, Run, Site, kib_of, wait_until};

const ROUNDS: usize = 5;
const CONNECTIONS: u32 = 64;
const DIRECT: &str = "at its own node";
const FROZEN: usize = 10_000;
const CYCLES: usize = 5;
/// What a node asks on a timer, with or without requests: its lease, the roster, changes, garbage,
/// usage and the template cache.
const OF_TIMERS: &str = "nodes|changes|affinities|loose_places|accounts|settings|templates|^(BEGIN|COMMIT|LISTEN|UNLISTEN)|advisory|pg_current_xact_id";

fn main() {
    let world = World::start().unwrap();
    let mut site = Site::with_folder(&world, "30s");
    count_statements(&mut site);
    let mut nodes = site.nodes::<3>();
    if is_wanted("hop") {
        hop(&world, &site, &nodes);
    }
    if is_wanted("rows") {
        rows(&world, &site, &mut nodes);
    }
}

fn hop(world: &World, site: &Site, nodes: &[Gateway; 3]) {
    let [owner, other, _] = nodes;
    let sandbox = Guarded::start(owner, "--name app");
    let app = format!(
        "server {{ listen 8000; location / {{ {} }} }}",
        peers::kibibyte()
    );
    let _app = peers::nginx(world, &sandbox.network, "1", &app, "127.0.0.1:8000");
    let host = format!("Host: {}", other.port_host("app", 8000));
    let token = format!("Postern-Traffic-Token: {}", other.run("token app"));
    let load = |side: usize, connections| {
        let wrk = [other, owner][side].host().command("wrk");
        wrk::load(wrk, connections, &[&host, &token], "http://127.0.0.1:7070/")
    };

    let [passed, direct] = interleave(ROUNDS, |side| 1e6 / load(side, 1).per_second);
    report(
        "One request at a time, through another node: µs",
        &passed,
        &[(DIRECT, &direct, Target::None)],
    );
    let cpu = || wrk::cpu_microseconds(owner.pid()) + wrk::cpu_microseconds(other.pid());
    let [passed, direct] = interleave(ROUNDS, |side| {
        let before = cpu();
        let requests = load(side, CONNECTIONS).requests;
        (cpu() - before) / requests
    });
    report(
        "CPU of both gateways for a request: µs",
        &passed,
        &[(DIRECT, &direct, Target::AtMost(4.0))],
    );

    let (mut requests, mut loaded) = (0.0, 0.0);
    let (all, others) = statements(site, || {
        loaded = time(|| {
            requests = (0..2 * ROUNDS)
                .map(|round| load(round % 2, CONNECTIONS).requests)
                .sum()
        });
    });
    let (idle, _) = statements(site, || {
        std::thread::sleep(Duration::from_secs_f64(loaded / 1e3))
    });
    println!("Statements from 3 nodes in {:.0} s", loaded / 1e3);
    println!("  {idle} when idle, and {all} during {requests} requests, half of them passed on");
    println!(
        "  {others} of those from no timer{}",
        Target::AtMost(0.0).judge(others)
    );
}

fn rows(world: &World, site: &Site, nodes: &mut [Gateway; 3]) {
    let id = nodes[0].run("create");
    let counter = Counter::start(&nodes[0], &id);
    let freeze = || {
        nodes[0].run(&format!("freeze {id}"));
        wait_until("it is uploaded", || {
            nodes
                .iter()
                .all(|it| it.metric("postern_cluster_unsent_layers") == 0.0)
        });
    };
    freeze();
    let changes = || query(site, "SELECT count(*) FROM changes");
    let before = changes();
    let cycle = |_| {
        counter.count(&nodes[1], 1);
        freeze();
    };
    let (all, _) = statements(site, || (0..CYCLES).for_each(cycle));
    let [all, changed] = [all, changes() - before].map(|sum| sum / CYCLES as f64);
    println!("A wake and a freeze, with 3 nodes\n  {all:.0} statements, {changed:.0} changed rows");

    let stored = || {
        query(
            site,
            "SELECT pg_total_relation_size('sandboxes') + pg_total_relation_size('versions')",
        )
    };
    let restart = |node: &mut Gateway| {
        node.stop();
        (
            time(|| site.up(node)),
            kib_of(node.pid(), "smaps_rollup", "Anonymous:") as f64,
        )
    };
    let (bytes, (milliseconds, kib)) = (stored(), restart(&mut nodes[2]));
    world.run(copy(site, &id));
    let (more_milliseconds, more_kib) = restart(&mut nodes[2]);
    assert_eq!(nodes[2].run("ls").lines().count(), FROZEN + 2);
    let each = |more: f64| more / FROZEN as f64;
    println!("Each of {FROZEN} frozen sandboxes on another node, with one version");
    println!(
        "  {:.1} KiB of the database",
        each(stored() - bytes) / 1024.0
    );
    println!("  {:.1} KiB of a node's memory", each(more_kib - kib));
    println!(
        "  {:.0} µs of a node's start",
        1e3 * each(more_milliseconds - milliseconds)
    );
}

/// Freezing each would take hours, so they are copies of one's rows, on a node that is only a row.
async fn copy(site: &Site<'_>, original: &str) {
    let key = MasterKey::from_hex(&Site::master_key()).unwrap();
    let store = Store::open(&site.postgres.url(), key).await.unwrap();
    store
        .join("elsewhere", "127.0.0.1:1", "{}", Duration::ZERO)
        .await
        .unwrap();
    let version = stored::lineage(&store, original).await.pop().unwrap();
    let mut row = store.sandboxes().await.unwrap().remove(0);
    for number in 0..FROZEN {
        row.id = format!("copy{number:016}");
        let copy = VersionRow {
            id: row.id.clone(),
            sandbox: Some(row.id.clone()),
            ..version.clone()
        };
        store.add_version(&copy, Holder::List).await.unwrap();
        row.version = copy.id;
        store.insert_sandbox(&row).await.unwrap();
    }
}

fn count_statements(site: &mut Site) {
    site.postgres.stop().unwrap();
    let settings = site.postgres.folder().join("data/postgresql.conf");
    let mut settings = std::fs::File::options()
        .append(true)
        .open(settings)
        .unwrap();
    writeln!(settings, "shared_preload_libraries = pg_stat_statements").unwrap();
    site.postgres.up().unwrap();
    query(site, "CREATE EXTENSION pg_stat_statements; SELECT 0");
}

/// How many the server ran during `work`, and how many of those no timer sends.
fn statements(site: &Site, work: impl FnOnce()) -> (f64, f64) {
    query(site, "SELECT count(pg_stat_statements_reset())");
    work();
    let calls = "SELECT COALESCE(sum(calls), 0) FROM pg_stat_statements WHERE query !~ 'pg_stat_statements'";
    (
        query(site, calls),
        query(site, &format!("{calls} AND query !~ '{OF_TIMERS}'")),
    )
}

fn query(site: &Site, sql: &str) -> f64 {
    let mut psql = Command::new("psql");
    psql.args(["-XqtA", "-c", sql, &site.postgres.url()])
        .succeed()
        .parse()
        .unwrap()
}
