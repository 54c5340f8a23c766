//! Starting, listing, signalling and reaping commands.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::json;

use crate::client::base64;
use crate::fixture::{Agent, is_alive, shell, wait_until, with};

#[test]
fn reports_both_outputs_and_the_exit_code() {
    let outcome = Agent::new().run(r"printf 'out\xff'; echo err >/dev/stderr; exit 3");
    assert_eq!(outcome.stdout, b"out\xff");
    assert_eq!(outcome.stderr, b"err\n");
    assert_eq!(outcome.end["exitCode"], 3);
    assert_eq!(outcome.end["exited"], true);
    assert!(outcome.error.is_null());
}

#[test]
fn a_signal_death_is_128_plus_the_signal() {
    let agent = Agent::new();
    for signal in [libc::SIGKILL, libc::SIGPIPE, 40] {
        let end = agent.run(&format!("kill -{signal} $$")).end;
        assert_eq!(end["exitCode"], 128 + signal);
        assert_eq!(end["exited"], false);
    }
}

#[test]
fn runs_as_the_chosen_user_in_their_home() {
    let agent = Agent::new();
    let script = "echo $(id -u) $(id -G) $USER $HOME $(pwd -P)";
    let home = agent.home.display();
    let expected = format!("61000 61000 61001 user {home} {home}\n");
    assert_eq!(agent.run(script).text(), expected);

    let as_user = |name: &str| {
        let basic = format!("Basic {}", base64(format!("{name}:")));
        let stream = agent.stream("Start", shell(script), &[("Authorization", &basic)]);
        stream.outcome()
    };
    assert_eq!(as_user("root").text(), "0 0 root / /\n");
    as_user("ghost").assert_refused("unauthenticated", "ghost");
}

#[test]
fn an_image_without_accounts_runs_commands_as_root() {
    let agent = Agent::new();
    fs::remove_dir_all(agent.root.join("etc")).unwrap();
    assert_eq!(agent.run("id -u").text(), "0\n");
}

#[test]
fn cwd_starts_at_the_home_and_must_be_a_folder() {
    let agent = Agent::new();
    agent.write("home/src/file", "");
    let pwd = |cwd| {
        let process = json!({ "cmd": "pwd", "cwd": cwd });
        agent.start(json!({ "process": process })).outcome()
    };
    let expected = format!("{}/src\n", agent.home.display());
    assert_eq!(pwd("src").text(), expected);
    assert_eq!(pwd("~/src").text(), expected);
    pwd("absent").assert_refused("invalid_argument", "absent");
    pwd("src/file").assert_refused("invalid_argument", "not a directory");
}

#[test]
fn the_program_is_looked_up_in_the_commands_own_path() {
    let agent = Agent::new();
    symlink("/bin/bash", agent.home.join("tool")).unwrap();
    agent.write("home/data", "");
    let run = |cmd, envs| {
        let process = json!({ "cmd": cmd, "args": ["-c", "echo ran"], "envs": envs });
        agent.start(json!({ "process": process })).outcome()
    };
    let path = || json!({ "PATH": agent.home });
    assert_eq!(run("tool", path()).text(), "ran\n");
    run("tool", json!({})).assert_refused("not_found", "tool");
    run("bash", path()).assert_refused("not_found", "in PATH");
    run("./data", json!({})).assert_refused("permission_denied", "data");
    run("", json!({})).assert_refused("invalid_argument", "cmd");
    run("bash", json!({ "A=B": "" })).assert_refused("invalid_argument", "A=B");
    assert!(agent.running().is_empty());
}

#[test]
fn a_command_inherits_no_descriptor_or_variable_of_the_agent() {
    let agent = Agent::new();
    let mut other = agent.start(with(shell("cat"), json!({ "pty": {} })));
    other.pid();
    assert_eq!(agent.run("ls /proc/$$/fd; true").text(), "0\n1\n2\n");
    let variables = agent.start(json!({ "process": { "cmd": "env" } }));
    let text = variables.outcome().text();
    let names: Vec<_> = text.lines().filter_map(|l| l.split('=').next()).collect();
    let expected = ["HOME", "LANG", "LOGNAME", "PATH", "PWD", "SHELL", "USER"];
    assert_eq!(names, expected);
}

#[test]
fn a_listed_command_is_signalled_by_tag_with_its_children() {
    let agent = Agent::new();
    let script = "sleep 300 & echo $!; wait";
    let mut stream = agent.start(with(shell(script), json!({ "tag": "web" })));
    let (pid, child) = (stream.pid(), stream.until("\n"));
    let config = json!({ "cmd": "bash", "args": ["-c", script], "envs": {} });
    let entry = json!({ "pid": pid, "tag": "web", "config": config });
    assert_eq!(agent.running(), [entry]);

    let signal = |name| json!({ "process": { "tag": "web" }, "signal": name });
    let unknown = agent.call("SendSignal", signal("SIGNAL_UNSPECIFIED"));
    assert_eq!(unknown["code"], "invalid_argument");
    assert_eq!(
        agent.call("SendSignal", signal("SIGNAL_SIGTERM")),
        json!({})
    );
    assert_eq!(stream.outcome().end["exitCode"], 143);
    wait_until("the child dies", || !is_alive(child.trim()));

    assert!(agent.running().is_empty());
    let again = agent.call("SendSignal", signal("SIGNAL_SIGINT"));
    assert_eq!(again["code"], "not_found");
}

#[test]
fn orphans_are_reaped_and_no_exit_code_is_lost() {
    // Orphans then come to this process, as they do to PID 1.
    nix::sys::prctl::set_child_subreaper(true).unwrap();
    let agent = Agent::new();
    let start = |code| agent.start(shell(&format!("(sleep 0.05 & echo $!); exit {code}")));
    let streams: Vec<_> = (0..40).map(start).collect();
    for (code, stream) in streams.into_iter().enumerate() {
        let outcome = stream.outcome();
        assert_eq!(outcome.end["exitCode"], code);
        let orphan = Path::new("/proc").join(outcome.text().trim());
        wait_until("the orphan is reaped", || !orphan.exists());
    }
}
