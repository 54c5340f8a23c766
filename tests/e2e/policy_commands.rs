//! The policy commands that need no gateway, run without root.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Finished, Run, assert_contains, binary};

const POLICY: &str = "\
allow:
  - api.example.test
  - {host: git.example.test, methods: [GET], paths: ['/acme/**']}
tests:
  - allow: https://api.example.test/
  - deny: POST https://git.example.test/acme/app
";

struct Desk(TempDir);

impl Desk {
    fn with(files: &[(&str, &str)]) -> Desk {
        let folder = TempDir::new().unwrap();
        std::fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o755)).unwrap();
        for (name, content) in files {
            std::fs::write(folder.path().join(name), content).unwrap();
        }
        Desk(folder)
    }

    fn policy(&self, line: &str) -> Finished {
        // Through a descriptor, since the checkout may be closed to other users.
        let script = r#"exec setpriv --reuid 65534 --regid 65534 --clear-groups /dev/fd/3 policy "$@" 3<"$0""#;
        let mut command = Command::new("sh");
        command
            .args(["-c", script])
            .arg(binary())
            .args(line.split(' '));
        command
            .env_remove("POSTERN_URL")
            .current_dir(self.0.path())
            .finish()
    }
}

#[test]
fn exit_codes_tell_valid_from_denied_from_invalid() {
    let failing = POLICY.replace("- deny: POST", "- allow: POST");
    let desk = Desk::with(&[
        ("good.yaml", POLICY),
        ("failing.yaml", &failing),
        ("broken.yaml", "allow:\n  - *.example.test\n"),
        (
            "shadowed.yaml",
            "allow: [a.example.test]\ndeny: ['*.example.test']",
        ),
        ("ceiling.yaml", "default: allow\ndeny: [api.example.test]"),
    ]);
    let cases = [
        ("check good.yaml", 0, "valid"),
        ("check github", 0, "valid"),
        ("check shadowed.yaml", 0, "1 warning"),
        ("check shadowed.yaml --strict", 1, "shadowed.yaml:1"),
        ("check broken.yaml", 2, "\"*.example.test\""),
        ("check missing.yaml", 2, "missing.yaml"),
        ("check good.yaml --ceiling good.yaml", 2, "default"),
        ("test good.yaml", 0, "2 passed"),
        ("test failing.yaml", 1, "failing.yaml:6"),
        ("test broken.yaml", 2, "broken.yaml:2"),
        ("test good.yaml --ceiling ceiling.yaml", 1, "ceiling"),
        (
            "explain good.yaml api.example.test:443",
            0,
            "api.example.test",
        ),
        (
            "explain good.yaml GET https://git.example.test/acme/app",
            0,
            "git.example.test",
        ),
        (
            "explain good.yaml api.example.test:22",
            1,
            "api.example.test:22",
        ),
        (
            "explain good.yaml api.example.test:443 --ceiling ceiling.yaml",
            1,
            "ceiling",
        ),
        ("explain good.yaml api.example.test:99999", 2, "99999"),
        ("diff none good.yaml", 0, "api.example.test"),
    ];
    for (line, code, expected) in cases {
        let finished = desk.policy(line).expect_code(code);
        assert_contains(&(finished.stdout + &finished.stderr), expected);
    }
}

#[test]
fn results_come_as_json_too() {
    let desk = Desk::with(&[("good.yaml", POLICY)]);
    let json = |line| serde_json::from_str::<serde_json::Value>(&desk.policy(line).stdout).unwrap();
    assert_eq!(json("check good.yaml --json")["rules"], 2);
    assert_eq!(json("test good.yaml --json")["passed"], 2);
    assert_eq!(
        json("explain good.yaml other.example.test:443 --json")["allowed"],
        false
    );
    assert_eq!(
        json("diff good.yaml none --json")["removed"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn a_file_named_like_a_preset_does_not_replace_it() {
    let desk = Desk::with(&[("none", "default: allow")]);
    desk.policy("explain none a.example.test:443")
        .expect_code(1);
    desk.policy("explain ./none a.example.test:443")
        .expect_code(0);
}
