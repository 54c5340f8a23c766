//! Watching folders, by stream and by polling.

use serde_json::{Value, json};

use crate::client::{Headers, Request, Response, envelope};
use crate::fixture::{Agent, RAW, STREAMING, wait_until};

fn watch(agent: &Agent, message: Value, headers: Headers) -> Response {
    let headers = [&[STREAMING], headers].concat();
    Request::open(
        agent.address,
        "POST /filesystem.Filesystem/WatchDir",
        &headers,
    )
    .finish(&envelope(&message))
}

/// Such as `CREATE a, WRITE a`.
fn poll(agent: &Agent, watcher: &Value) -> String {
    let answer = agent.files("GetWatcherEvents", watcher.clone());
    let events = answer["events"].as_array().unwrap().iter();
    let describe = |event: &Value| {
        let [kind, name] = ["type", "name"].map(|field| event[field].as_str().unwrap());
        format!("{} {name}", kind.strip_prefix("EVENT_TYPE_").unwrap())
    };
    events.map(describe).collect::<Vec<_>>().join(", ")
}

#[test]
fn a_poll_returns_all_that_has_happened() {
    let agent = Agent::new();
    agent.sh("mkdir below");
    let watcher = agent.files("CreateWatcher", json!({ "path": "." }));
    agent.sh("echo > a; chmod +x a; mv a b; rm b; touch below/unseen");
    let expected = "CREATE a, WRITE a, CHMOD a, RENAME a, CREATE b, REMOVE b";
    assert_eq!(poll(&agent, &watcher), expected);
    assert_eq!(poll(&agent, &watcher), "");
    for (query, content, expected) in [
        ("path=up", "content", "CREATE up, CHMOD up, WRITE up"),
        ("path=up", "content", "CHMOD up, WRITE up, WRITE up"),
        ("path=up", "", "CHMOD up, WRITE up"),
        ("path=empty", "", "CREATE empty, CHMOD empty"),
    ] {
        agent.upload(query, &[RAW], content.as_bytes());
        assert_eq!(poll(&agent, &watcher), expected);
    }
    assert_eq!(agent.files("RemoveWatcher", watcher.clone()), json!({}));
    assert_eq!(
        agent.files("GetWatcherEvents", watcher)["code"],
        "not_found"
    );
}

#[test]
fn a_recursive_watch_follows_folders_as_they_come_move_and_go() {
    let agent = Agent::new();
    agent.sh("mkdir -p top/old out; ln -s ../out top/link; ln -s top in");
    let watcher = agent.files("CreateWatcher", json!({ "path": "in", "recursive": true }));
    let after = |script| {
        agent.sh(script);
        poll(&agent, &watcher)
    };
    assert_eq!(after(": > top/old/f; : > out/f"), "CREATE old/f");
    let made = "CREATE a, CREATE a/b, CREATE a/b/c, CREATE a/b/c/f";
    assert_eq!(after("mkdir -p top/a/b/c; : > top/a/b/c/f"), made);
    let moved = "RENAME a, CREATE z, REMOVE z/b/c/f";
    assert_eq!(after("mv top/a top/z; rm top/z/b/c/f"), moved);
    assert_eq!(after("mv top/z out; : > out/z/b/f"), "RENAME z");
    assert_eq!(
        after("rm top/link; rm -r top/old"),
        "REMOVE link, REMOVE old/f, REMOVE old"
    );
    assert_eq!(after("rmdir top"), "REMOVE .");
}

#[test]
fn a_stream_starts_reports_keeps_alive_and_times_out() {
    let agent = Agent::new();
    let terms = json!({ "path": ".", "includeEntry": true });
    let mut stream = watch(&agent, terms.clone(), &[]);
    assert_eq!(stream.next().unwrap(), json!({ "start": {} }));
    agent.sh("mkdir a");
    let event = stream.next().unwrap();
    assert_eq!(event["filesystem"]["name"], "a");
    assert_eq!(event["filesystem"]["entry"]["owner"], "user");
    agent.sh("rmdir a");
    let removal = json!({ "filesystem": { "name": "a", "type": "EVENT_TYPE_REMOVE" } });
    assert_eq!(stream.next().unwrap(), removal);

    let mut quiet = watch(&agent, terms.clone(), &[("Keepalive-Ping-Interval", "1")]);
    quiet.next().unwrap();
    assert_eq!(quiet.next().unwrap(), json!({ "keepalive": {} }));
    let brief = watch(&agent, terms, &[("Connect-Timeout-Ms", "50")]);
    brief
        .outcome()
        .assert_refused("deadline_exceeded", "timeout");

    agent.sh("touch file");
    let refusal = |path| watch(&agent, json!({ "path": path }), &[]).outcome();
    refusal("nowhere").assert_refused("not_found", "nowhere");
    refusal("file").assert_refused("invalid_argument", "not a directory");
}

#[test]
fn watchers_are_limited_and_a_disconnect_frees_one() {
    let agent = Agent::new();
    let create = || agent.files("CreateWatcher", json!({}));
    let mut stream = watch(&agent, json!({}), &[]);
    stream.next().unwrap();
    for _ in 1..100 {
        assert!(create()["watcherId"].is_string());
    }
    assert_eq!(create()["code"], "resource_exhausted");
    drop(stream);
    wait_until("there is room again", || create()["watcherId"].is_string());
}

#[test]
fn a_watcher_that_nobody_polls_ends_with_an_error() {
    let agent = Agent::new();
    let watcher = agent.files("CreateWatcher", json!({}));
    let queue = std::fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let rounds = queue.trim().parse::<u32>().unwrap() + 20_000;
    agent.sh(&format!(
        "exec 3>a 4>b; for i in $(seq {rounds}); do echo >&3; echo >&4; done"
    ));
    assert!(poll(&agent, &watcher).starts_with("CREATE a, CREATE b, WRITE a, WRITE b"));
    wait_until("the loss is reported", || {
        agent.files("GetWatcherEvents", watcher.clone())["code"] == "resource_exhausted"
    });
}
