//! `postern skill`.

use std::fs;
use std::process::Command;

use crate::support::{Run, assert_contains, binary};

#[test]
fn the_skill_is_written_but_never_over_another() {
    let folder = tempfile::tempdir().unwrap();
    let skill = |arguments: &[&str]| {
        let mut command = Command::new(binary());
        command
            .arg("skill")
            .args(arguments)
            .current_dir(&folder)
            .finish()
    };
    let read = |path| fs::read_to_string(folder.path().join(path)).unwrap();
    let text = skill(&["-"]).expect_code(0).stdout;
    assert!(text.starts_with("---\nname: postern\ndescription: "));
    assert_eq!(text.lines().nth(3), Some("---"));
    for _ in 0..2 {
        skill(&["skills/postern"]).expect_code(0);
        assert_eq!(read("skills/postern/SKILL.md"), text);
    }
    fs::write(folder.path().join("SKILL.md"), "mine").unwrap();
    assert_contains(&skill(&[]).expect_code(1).stderr, "--force");
    assert_eq!(read("SKILL.md"), "mine");
    skill(&["--force"]).expect_code(0);
    assert_eq!(read("SKILL.md"), text);
}

/// A command that parses gets as far as missing its gateway, or needs none.
#[test]
fn every_command_in_the_skill_parses() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("policy.yaml"), "allow: [example.com]").unwrap();
    let parses = |line: &str| {
        let mut shell = Command::new("sh");
        let script = format!("postern() {{ \"$0\" \"$@\"; }}\n{line}");
        shell
            .args(["-c", &script])
            .arg(binary())
            .current_dir(&folder);
        let finished = shell
            .env_clear()
            .env("POSTERN_HOME", folder.path())
            .finish();
        finished.code == Some(0) || finished.stderr.contains("no gateway has run")
    };
    assert!(!parses("postern ls --no-such-flag"));

    let text = Command::new(binary()).args(["skill", "-"]).succeed();
    // Fenced blocks and inline code alike lie between backticks.
    let code = text.split('`').skip(1).step_by(2).flat_map(str::lines);
    let commands: Vec<_> = code.filter(|line| line.starts_with("postern ")).collect();
    assert!(commands.len() >= 15);
    for line in commands {
        assert!(parses(line), "{line}");
    }
}
