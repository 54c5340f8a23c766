//! Jobs.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::client::{Request, Response};
use crate::fixture::{Agent, UNARY, shell, wait_until, with};

const FOLDER: &str = "var/lib/postern/jobs";
const MIB: u64 = 1 << 20;

fn start(agent: &Agent, script: &str) -> u64 {
    agent
        .start(with(shell(script), json!({ "job": true })))
        .pid()
}

fn post(agent: &Agent, path: &str, message: Value) -> Response {
    let request = Request::open(agent.address, &format!("POST {path}"), &[UNARY]);
    request.finish(message.to_string().as_bytes())
}

fn read(agent: &Agent, id: u64, offset: u64, follow: bool) -> impl Iterator<Item = Value> {
    let message = json!({ "offset": offset, "follow": follow });
    let lines = BufReader::new(post(agent, &format!("/jobs/{id}/output"), message)).lines();
    lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap())
}

fn text(events: &[Value], stream: &str) -> String {
    let of_stream = events.iter().filter(|event| event["type"] == stream);
    let decode = |event: &Value| STANDARD.decode(event["data"].as_str().unwrap()).unwrap();
    String::from_utf8(of_stream.flat_map(decode).collect()).unwrap()
}

fn wait_for_end(agent: &Agent, id: u64) -> Value {
    read(agent, id, u64::MAX, true).last().unwrap()["job"].take()
}

fn list(agent: &Agent) -> Vec<Value> {
    serde_json::from_value(agent.get("/jobs", &[]).json()).unwrap()
}

fn settle(agent: &Agent) {
    let answer = post(agent, "/settle", json!({ "endProcesses": false }));
    assert_eq!(answer.status, 204);
}

/// Another agent with the same saved jobs, as after a boot.
fn reboot(agent: &Agent) -> Agent {
    settle(agent);
    let next = Agent::new();
    fs::create_dir_all(next.root.join(FOLDER)).unwrap();
    for file in fs::read_dir(agent.root.join(FOLDER)).unwrap().flatten() {
        fs::copy(file.path(), next.root.join(FOLDER).join(file.file_name())).unwrap();
    }
    next
}

#[test]
fn a_job_is_replayed_and_followed_and_a_plain_command_is_no_job() {
    let agent = Agent::new();
    agent.sh("true");
    let id = start(&agent, "echo $$; read; echo late >&2; exit 3");
    let mut following = read(&agent, id, 0, true);
    assert_eq!(
        text(&[following.next().unwrap()], "stdout"),
        format!("{id}\n")
    );
    let so_far = Vec::from_iter(read(&agent, id, 1, false));
    assert_eq!(text(&so_far, "stdout"), format!("{id}\n")[1..]);
    assert_eq!(so_far[1]["job"]["state"], "running");

    agent.send_line(id);
    let rest = Vec::from_iter(following);
    assert_eq!(text(&rest, "stderr"), "late\n");
    let job = &rest[1]["job"];
    assert_eq!(
        (&job["state"], &job["exitCode"]),
        (&json!("exited"), &json!(3))
    );
    assert_eq!(
        job["command"],
        "bash -c 'echo $$; read; echo late >&2; exit 3'"
    );
    assert_eq!(list(&agent), std::slice::from_ref(job));
    assert_eq!(agent.get("/jobs/1", &[]).status, 404);
}

#[test]
fn a_stop_and_a_timeout_are_told_apart() {
    let agent = Agent::new();
    let id = start(&agent, "sleep 600");
    let stopped = post(&agent, &format!("/jobs/{id}/stop"), json!({})).json();
    assert_eq!(
        (&stopped["state"], &stopped["exitCode"]),
        (&json!("killed"), &json!(143))
    );

    let message = with(shell("sleep 600"), json!({ "job": true }));
    let id = (agent.stream("Start", message, &[("Connect-Timeout-Ms", "200")])).pid();
    let late = wait_for_end(&agent, id);
    assert_eq!(
        (&late["state"], &late["exitCode"]),
        (&json!("timed_out"), &json!(124))
    );
}

#[test]
fn only_the_latest_output_is_kept_and_no_reader_holds_a_job_up() {
    let agent = Agent::new();
    let quiet = start(&agent, "echo quiet");
    let id = start(&agent, "read; head -c 30M /dev/zero; echo last");
    let stalled = read(&agent, id, 0, true);
    agent.send_line(id);
    let job = wait_for_end(&agent, id);
    assert_eq!(job["outputBytes"], 30 * MIB + 5);
    for events in [
        Vec::from_iter(stalled),
        Vec::from_iter(read(&agent, id, 0, true)),
    ] {
        let dropped: u64 = events
            .iter()
            .filter_map(|event| event["bytes"].as_u64())
            .sum();
        let kept = text(&events, "stdout");
        assert!(dropped > 0 && kept.ends_with("last\n") && kept.len() as u64 > 3 * MIB);
        assert_eq!(dropped + kept.len() as u64, 30 * MIB + 5);
    }

    for _ in 0..9 {
        wait_for_end(&agent, start(&agent, "head -c 4M /dev/zero"));
    }
    let kept =
        |job: &Value| job["outputBytes"].as_u64().unwrap() - job["droppedBytes"].as_u64().unwrap();
    let total: u64 = list(&agent).iter().map(kept).sum();
    assert!((31 * MIB..=32 * MIB).contains(&total), "{total}");
    assert_eq!(
        text(&Vec::from_iter(read(&agent, quiet, 0, true)), "stdout"),
        "quiet\n"
    );
}

#[test]
fn the_jobs_that_ended_first_are_forgotten_but_never_a_running_one() {
    let agent = Agent::new();
    let running = start(&agent, "sleep 600");
    let run = |_| wait_for_end(&agent, start(&agent, ":"))["id"].take();
    let ended = Vec::from_iter((0..258).map(run));
    let listed = Vec::from_iter(list(&agent).into_iter().map(|mut job| job["id"].take()));
    assert_eq!(listed, [&[json!(running)], &ended[2..]].concat());
    settle(&agent);
    assert_eq!(fs::read_dir(agent.root.join(FOLDER)).unwrap().count(), 257);
}

#[test]
fn a_boot_keeps_jobs_and_a_damaged_file_costs_only_its_own() {
    let agent = Agent::new();
    let done = start(&agent, "echo out; echo err >&2; exit 7");
    let before = wait_for_end(&agent, done);
    let cut = start(&agent, "echo begun; sleep 600");
    read(&agent, cut, 0, true).next().unwrap();
    let next = reboot(&agent);
    assert_eq!(
        agent.root.join(FOLDER).metadata().unwrap().mode() & 0o777,
        0o700
    );
    next.write(&format!("{FOLDER}/1"), "{\n");
    fs::create_dir(next.root.join(FOLDER).join("2")).unwrap();

    let jobs = list(&next);
    assert_eq!((jobs.len(), &jobs[0]), (2, &before));
    let events = Vec::from_iter(read(&next, done, 0, true));
    assert_eq!(
        [text(&events, "stdout"), text(&events, "stderr")],
        ["out\n", "err\n"]
    );
    let events = Vec::from_iter(read(&next, cut, 0, true));
    assert_eq!(text(&events, "stdout"), "begun\n");
    let job = &events[1]["job"];
    assert_eq!(
        (&job["state"], &job["exitCode"]),
        (&json!("interrupted"), &Value::Null)
    );
}

#[test]
fn jobs_need_no_disk_and_are_saved_once_it_takes_them() {
    let agent = Agent::new();
    agent.write("var", "in the way");
    let id = start(&agent, "echo kept");
    wait_until("it ends", || list(&agent)[0]["state"] == "exited");
    settle(&agent);
    fs::remove_file(agent.root.join("var")).unwrap();
    let next = reboot(&agent);
    assert_eq!(
        text(&Vec::from_iter(read(&next, id, 0, true)), "stdout"),
        "kept\n"
    );
}
