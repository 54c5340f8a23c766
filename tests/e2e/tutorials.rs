//! Runs the tutorials as an ordinary user, and compares what they print with what they show.

use std::fmt::Write;

use postern_harness::World;

use crate::agents::{self, KEY};
use crate::support::{Developer, Run, tool};

const SEPARATOR: &str = "=== next command ===\n";
const VARIES: char = '…';

/// A `console` block holds commands and their output. Any other is a file, named in its first line.
fn follow(developer: &Developer, name: &str) {
    let path = format!("{}/docs/tutorials/{name}.md", env!("CARGO_MANIFEST_DIR"));
    let page = std::fs::read_to_string(path).unwrap();
    let (mut script, mut shown) = (String::from("exec 2>&1\n"), Vec::new());
    for block in page.split("```").skip(1).step_by(2) {
        let (kind, content) = block.split_once('\n').unwrap();
        if kind != "console" {
            let file = content.lines().next().unwrap().split(' ').nth(1).unwrap();
            writeln!(script, "cat >{file} <<'END'\n{content}END").unwrap();
            continue;
        }
        for step in format!("\n{content}").split("\n$ ").skip(1) {
            let (command, output) = step.split_once('\n').unwrap_or((step, ""));
            write!(script, "printf '{SEPARATOR}'\n{command}").unwrap();
            // The reader has a second terminal.
            if command.starts_with("postern up") {
                script += " 2>../up.log &
                    for _ in $(seq 600); do grep -qs Worker ../up.log && break; sleep 0.1; done; cat ../up.log";
            }
            script += "\n";
            shown.push((command.to_owned(), output.trim_end().to_owned()));
        }
    }
    developer.write("app/key.txt", KEY);
    let printed = developer
        .command("bash")
        .args(["-c", &script])
        .finish()
        .stdout;
    let printed = Vec::from_iter(printed.split(SEPARATOR).skip(1));
    assert_eq!(printed.len(), shown.len());
    for ((command, shown), printed) in shown.iter().zip(printed) {
        assert!(matches(shown, printed.trim_end()), "$ {command}\n{printed}");
    }
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once(VARIES) else {
        return pattern == text;
    };
    text.strip_prefix(start).is_some_and(|text| {
        let mut ends = text.char_indices().map(|(at, _)| at).chain([text.len()]);
        ends.any(|at| matches(rest, &text[at..]))
    })
}

#[test]
#[ignore = "slow: make test-full"]
fn for_a_developer() {
    let world = World::start().unwrap();
    let _services = agents::start_services(&world);
    follow(&agents::developer(&world), "developer");
}

#[test]
fn for_a_security_team() {
    let world = World::start().unwrap();
    let _api = world
        .https("api.example.com")
        .requiring_key(KEY)
        .start()
        .unwrap();
    let _paste = world.https("paste.example.com").start().unwrap();
    follow(&Developer::with_repository(&world), "security");
}

#[test]
#[ignore = "slow: make test-full"]
fn for_a_product() {
    let world = World::start().unwrap();
    let mut developer = Developer::with_repository(&world);
    developer.use_images("base");
    developer.add_to_path(&tool("node/bin"));
    developer.run(&format!(
        "ln -s {}/tests/node_modules .",
        env!("CARGO_MANIFEST_DIR")
    ));
    follow(&developer, "product");
}
