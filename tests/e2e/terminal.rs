//! The command line as a person meets it: `shell` on a real terminal, `cp`, and input to `exec`.

mod copies;
pub mod pty;
mod repositories;
mod shells;
mod skill;

use std::fs::{self, File};
use std::process::Command;

use postern_harness::World;

use crate::support::{Gateway, Run, assert_contains, binary};

#[test]
fn a_person_works_in_a_sandbox() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name box");
    gateway.run("exec box --user root -- rm /usr/bin/tar /usr/bin/cp");

    input_passes_through_exec(&world, &gateway);
    copies::a_folder_goes_there_and_back(&gateway);
    copies::a_copy_needs_no_root(&world, &gateway);
    copies::failures_name_their_cause(&gateway);
    copies::progress_shows_and_an_interruption_loses_nothing(&gateway);
    copies::one_sandbox_copies_to_another(&gateway);
    shells::keys_sizes_and_the_exit_code_pass(&gateway);
    shells::a_script_needs_no_terminal(&gateway);
    shells::the_terminal_is_restored_however_it_ends(&gateway);
}

fn input_passes_through_exec(world: &World, gateway: &Gateway) {
    let input = random_bytes(4 << 20);
    let mut echo = world.host().command("sh");
    echo.args(["-c", "cat | \"$0\" exec box -- cat > echoed"]);
    echo.arg(binary()).current_dir(gateway.path(""));
    echo.env("POSTERN_HOME", gateway.home());
    echo.env_remove("POSTERN_URL").env_remove("POSTERN_API_KEY");
    echo.start_with(&input).finish().expect_code(0);
    assert!(fs::read(gateway.path("echoed")).unwrap() == input);

    let mut uninterested = gateway.shell("box", "head -c 1 | wc -c");
    let finished = uninterested.start_with(&input).finish().expect_code(0);
    assert_eq!(finished.stdout, "1\n");

    let mut unreadable = gateway.shell("box", "cat");
    let output = unreadable.stdin(File::open("/").unwrap()).output().unwrap();
    assert_eq!(output.status.code(), Some(125));
    assert_contains(
        &String::from_utf8_lossy(&output.stderr),
        "cannot read stdin",
    );
}

#[test]
fn completions_are_printed_for_each_shell() {
    let script = |shell| {
        Command::new(binary())
            .args(["completions", shell])
            .succeed()
    };
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        assert_contains(&script(shell), "snapshot");
    }
    let ask = "COMP_WORDS=(postern shell --us); COMP_CWORD=2; _postern postern --us shell";
    let session = format!("{}\n{ask}; echo \"${{COMPREPLY[@]}}\"", script("bash"));
    let finished = Command::new("bash").start_with(session.as_bytes()).finish();
    assert_eq!(finished.expect_code(0).stdout, "--user\n");
}

fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::fill(&mut bytes);
    bytes
}
