//! Output streams: readers that are slow, absent, dead or late, and deadlines.

use std::fs;
use std::io;
use std::time::Duration;

use serde_json::json;

use crate::fixture::{Agent, is_alive, shell, wait_until};

/// Much more output than the pipe, the agent and both sockets hold.
const FLOOD: &str = "seq 6000000; touch flooded";

/// Waits until a child of `pid` has written something and then stopped writing.
fn wait_until_held_up(pid: u64) {
    let written = || {
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).ok()?;
        let io = fs::read_to_string(format!("/proc/{}/io", children.trim())).ok()?;
        let mut counts = io.lines().filter_map(|line| line.strip_prefix("wchar: "));
        counts
            .next()?
            .parse::<u64>()
            .ok()
            .filter(|&bytes| bytes > 0)
    };
    wait_until("the command is held up", || {
        let before = written();
        std::thread::sleep(Duration::from_millis(300));
        before.is_some() && before == written()
    });
}

#[test]
fn a_slow_reader_holds_its_command_up_and_loses_nothing() {
    let agent = Agent::new();
    let mut stream = agent.start(shell(FLOOD));
    wait_until_held_up(stream.pid());
    assert_eq!(agent.init(json!({})).status, 204);
    assert_eq!(agent.run("echo others run").text(), "others run\n");
    assert!(!agent.home.join("flooded").exists());

    let text = stream.outcome().text();
    assert!(
        text.lines()
            .map(|l| l.parse().ok())
            .eq((1..=6_000_000).map(Some))
    );
}

#[test]
fn a_command_outlives_its_reader_and_never_blocks_without_one() {
    let agent = Agent::new();
    let mut stream = agent.start(shell(&format!("{FLOOD}; read; echo last")));
    let pid = stream.pid();
    wait_until_held_up(pid);
    drop(stream);
    wait_until("the flood ends", || agent.home.join("flooded").exists());

    let connect = || agent.stream("Connect", json!({ "process": { "pid": pid } }), &[]);
    let mut readers = [connect(), connect()];
    assert_eq!(readers.each_mut().map(|reader| reader.pid()), [pid, pid]);
    agent.send_line(pid);
    for reader in readers {
        let outcome = reader.outcome();
        assert!(outcome.text().ends_with("last\n"));
        assert_eq!(outcome.end["exitCode"], 0);
    }
    connect().outcome().assert_refused("not_found", "pid");
}

#[test]
fn a_wake_frees_a_command_from_its_dead_reader() {
    let agent = Agent::new();
    let mut dead = agent.start(shell(FLOOD));
    wait_until_held_up(dead.pid());
    assert_eq!(agent.init(json!({ "dropConnections": true })).status, 204);
    wait_until("the flood ends", || agent.home.join("flooded").exists());

    let error = io::copy(&mut dead, &mut io::sink()).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    assert_eq!(agent.run("echo awake").text(), "awake\n");
}

#[test]
fn a_background_process_neither_delays_the_end_nor_dies_of_it() {
    let agent = Agent::new();
    // It floods the inherited pipe until the test has seen the end, or has gone.
    let background = "while [ -e hold ]; do seq 1000 >&2 || exit; done; seq 100000 && touch lived";
    agent.write("home/hold", "");
    let outcome = agent.run(&format!("({background}) & echo started"));
    assert_eq!(outcome.text(), "started\n");
    assert_eq!(outcome.end["exitCode"], 0);
    fs::remove_file(agent.home.join("hold")).unwrap();
    wait_until("it finishes", || agent.home.join("lived").exists());
}

#[test]
fn the_deadline_kills_the_process_group() {
    let agent = Agent::new();
    let script = shell("sleep 300 & echo $!; wait");
    let stream = agent.stream("Start", script, &[("Connect-Timeout-Ms", "3000")]);
    let outcome = stream.outcome();
    outcome.assert_refused("deadline_exceeded", "timeout");
    assert!(outcome.end.is_null());
    let child = outcome.text().trim().parse::<u32>().unwrap().to_string();
    wait_until("the child dies", || !is_alive(&child));
}

#[test]
fn the_deadline_holds_with_a_stalled_reader_or_none() {
    let agent = Agent::new();
    let start = |script| agent.stream("Start", shell(script), &[("Connect-Timeout-Ms", "2000")]);
    let mut stalled = start("yes");
    stalled.pid();
    start("sleep 300").pid();
    wait_until("both are killed", || agent.running().is_empty());
    stalled
        .outcome()
        .assert_refused("deadline_exceeded", "timeout");
}

#[test]
fn the_deadline_of_a_later_reader_ends_only_its_stream() {
    let agent = Agent::new();
    let mut first = agent.start(shell("read"));
    let pid = first.pid();
    let select = json!({ "process": { "pid": pid } });
    let second = agent.stream("Connect", select, &[("Connect-Timeout-Ms", "50")]);
    second
        .outcome()
        .assert_refused("deadline_exceeded", "timeout");
    agent.send_line(pid);
    assert_eq!(first.outcome().end["exitCode"], 0);
}

#[test]
fn a_quiet_stream_gets_keepalives_after_its_start() {
    let agent = Agent::new();
    let mut stream = agent.stream("Start", shell("read"), &[("Keepalive-Ping-Interval", "1")]);
    stream.pid();
    assert_eq!(stream.next(), Ok(json!({ "event": { "keepalive": {} } })));
}

#[test]
fn a_command_may_ask_to_be_hung_up_with_its_stream() {
    let agent = Agent::new();
    let start = |hang_up: bool| {
        let mut message = shell("sleep 300");
        message["hangUp"] = hang_up.into();
        agent.start(message).pid()
    };
    let (lasting, _) = (start(false), start(true));
    wait_until("one has ended", || agent.running().len() == 1);
    assert_eq!(agent.running()[0]["pid"], lasting);
}
