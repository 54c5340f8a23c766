//! `postern shell`.

use nix::sys::signal::Signal;

use super::pty::Terminal;
use crate::support::{Gateway, Run, assert_contains, send, wait_until};

pub fn keys_sizes_and_the_exit_code_pass(gateway: &Gateway) {
    let mut command = gateway.command(&["shell", "box", "--cwd", "/tmp"]);
    command.env("TERM", "a-terminal-that-no-image-knows");
    let mut terminal = Terminal::run(command);
    terminal.expect("$ ");
    assert!(!terminal.is_restored());
    terminal.press("echo é $USER $PWD $TERM $(stty size)\r");
    terminal.expect("é user /tmp xterm-256color 30 100\r\n");

    terminal.resize(77, 21);
    terminal.press("sh -c 'until stty size | grep -v 100; do sleep .1; done; exec sleep 600'\r");
    terminal.expect("21 77\r\n");
    terminal.press("\x03");
    terminal.expect("$ ");
    terminal.press("exit $(($? - 100))\r");
    assert_eq!(terminal.finish(), Some(30));
}

pub fn a_script_needs_no_terminal(gateway: &Gateway) {
    let mut shell = gateway.command(&["shell", "box", "--user", "root"]);
    let finished = shell.start_with(b"id -u\nexit 3\n").finish();
    assert_eq!(finished.expect_code(3).stdout, "0\n");

    let refused = gateway.attempt("shell box --user ghost").expect_code(125);
    assert_contains(&refused.stderr, "no user \"ghost\"");
    gateway
        .attempt("shell box -- no-such-program")
        .expect_code(127);
}

pub fn the_terminal_is_restored_however_it_ends(gateway: &Gateway) {
    let open = || {
        let script = r"printf '\33[?25lready'; exec sleep 601";
        let mut terminal = Terminal::run(gateway.command(&["shell", "box", "sh", "-c", script]));
        terminal.expect("ready");
        terminal
    };
    let assert_ends_with = |mut terminal: Terminal, code, words| {
        assert_eq!(terminal.finish(), Some(code));
        terminal.expect("\x1b[?25h");
        terminal.expect(words);
        wait_until("the program has been hung up", || {
            gateway.attempt("exec box -- pgrep -x sleep").code == Some(1)
        });
    };

    let terminal = open();
    send(terminal.pid(), Signal::SIGTERM);
    assert_ends_with(terminal, 143, "");

    let mut terminal = open();
    terminal.press("x\r~.");
    assert_ends_with(terminal, 125, "disconnected");

    let terminal = open();
    gateway.run("freeze box");
    assert_ends_with(terminal, 125, "frozen");
}
