//! Standard input and terminals.

use serde_json::json;

use crate::client::{base64, envelope};
use crate::fixture::{Agent, STREAMING, UNARY, shell, with};

#[test]
fn stdin_is_open_unless_declined() {
    let agent = Agent::new();
    let mut stream = agent.start(shell("wc -c"));
    let process = json!({ "pid": stream.pid() });
    // Far more than a pipe holds.
    let input = json!({ "process": process, "input": { "stdin": base64(vec![0xff; 1 << 20]) } });
    assert_eq!(agent.call("SendInput", input), json!({}));
    let closed = agent.call("CloseStdin", json!({ "process": process }));
    assert_eq!(closed, json!({}));
    assert_eq!(stream.outcome().text(), "1048576\n");

    let declined = json!({ "stdin": false });
    let mut stream = agent.start(with(shell("wc -c; sleep 300"), declined));
    let input = json!({ "process": { "pid": stream.pid() }, "input": { "stdin": "" } });
    assert_eq!(stream.until("\n"), "0\n");
    let refusal = agent.call("SendInput", input);
    assert_eq!(refusal["code"], "failed_precondition");
}

#[test]
fn streamed_input_arrives_before_the_request_ends() {
    let agent = Agent::new();
    let mut output = agent.start(shell("cat"));
    let start = json!({ "start": { "process": { "pid": output.pid() } } });
    let data = |text| envelope(&json!({ "data": { "input": { "stdin": base64(text) } } }));

    let mut input = agent.open("StreamInput", &[STREAMING]);
    input.send(&[envelope(&start), data("one")].concat());
    assert_eq!(output.until("one"), "one");
    input.send(&envelope(&json!({ "keepalive": {} })));
    for piece in data("two").chunks(3) {
        input.send(piece);
    }
    assert_eq!(output.until("two"), "two");
    let mut answer = input.finish(&[]);
    assert_eq!(answer.next(), Ok(json!({})));
    assert_eq!(answer.next(), Err(json!({})));

    let early = agent.open("StreamInput", &[STREAMING]).finish(&data("x"));
    early.outcome().assert_refused("invalid_argument", "start");
}

#[test]
fn input_that_is_never_read_ends_with_the_timeout_or_the_command() {
    let agent = Agent::new();
    let mut stream = agent.start(shell("sleep 300"));
    let process = json!({ "pid": stream.pid() });
    let input = json!({ "process": process, "input": { "stdin": base64(vec![0; 1 << 20]) } });
    let input = input.to_string().into_bytes();
    let impatient = agent.open("SendInput", &[UNARY, ("Connect-Timeout-Ms", "1000")]);
    assert_eq!(impatient.finish(&input).json()["code"], "deadline_exceeded");

    let mut stream = agent.start(shell("head -c 1"));
    let process = json!({ "pid": stream.pid() });
    let input = json!({ "process": process, "input": { "stdin": base64(vec![0; 1 << 20]) } });
    let refusal = agent.call("SendInput", input);
    assert_eq!(refusal["code"], "failed_precondition");
}

#[test]
fn a_terminal_has_a_size_and_sends_signals() {
    let agent = Agent::new();
    let size = |cols, rows| json!({ "size": { "cols": cols, "rows": rows } });
    let script = "stty size </dev/tty; read; stty size; exec cat";
    let mut stream = agent.start(with(shell(script), json!({ "pty": size(100, 30) })));
    let process = json!({ "pid": stream.pid() });
    let send = |input| agent.call("SendInput", json!({ "process": process, "input": input }));
    stream.until("30 100\r\n");

    let resize = json!({ "process": process, "pty": size(50, 20) });
    assert_eq!(agent.call("Update", resize), json!({}));
    assert_eq!(send(json!({ "pty": base64("\n") })), json!({}));
    stream.until("20 50\r\n");

    assert_eq!(send(json!({ "stdin": "" }))["code"], "failed_precondition");
    let close = agent.call("CloseStdin", json!({ "process": process }));
    assert_eq!(close["code"], "failed_precondition");
    // Once as the terminal's echo, once from cat, which is then surely running.
    send(json!({ "pty": base64("x\n") }));
    stream.until("x\r\nx\r\n");
    send(json!({ "pty": base64("\x03") }));
    assert_eq!(stream.outcome().end["exitCode"], 130);
}

#[test]
fn a_terminal_loses_no_output_at_exit() {
    let agent = Agent::new();
    let stream = agent.start(with(shell("seq 20000"), json!({ "pty": {} })));
    let expected: String = (1..=20_000).map(|n| format!("{n}\r\n")).collect();
    assert!(stream.outcome().text() == expected);
}
