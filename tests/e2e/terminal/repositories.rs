//! `postern cp` of git repositories, judged by what git on the host then runs.

use postern_harness::World;

use super::copies::on_host;
use crate::support::{Gateway, Run, assert_contains};

const COMMIT: &str = "git -c user.name=t -c user.email=t commit -q --allow-empty -m";
/// Each planted program leaves a file whose name starts with `ran-`.
const PLANT: &str = r#"
plant() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\ntouch %s/ran-%s\n' "$MARKS" "$2" >"$1"; chmod +x "$1"; }
monitor() { git config --file "$1" core.fsmonitor "touch $MARKS/ran-$2; false"; }
cd app
echo work >work; git add work; $COMMIT work
git update-ref refs/remotes/origin/config HEAD; git update-ref refs/remotes/origin/HEAD HEAD
git init -q --bare bare; git -C bare config core.bare false; git -C bare config core.worktree .
git init -q --separate-git-dir elsewhere pointed; echo 'gitdir: ../elsewhere' >pointed/.git
plant .git/hooks/post-checkout hook
plant scripts/linked linked
plant managed/.githooks/post-checkout managed
monitor shared.gitconfig included
monitor bare/config bare
monitor elsewhere/config pointed
monitor managed/.git/config config
"#;

#[test]
fn nothing_that_git_would_run_reaches_the_host_without_trust() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name box");
    let prepare = format!(
        "git init -q app; cd app; {COMMIT} first; git config include.path ../shared.gitconfig
         mkdir -p .git/hooks; ln -s ../../scripts/linked .git/hooks/post-commit
         git init -q managed; git -C managed config core.hooksPath .githooks"
    );
    on_host(&gateway, &prepare);
    gateway.run("cp app box:");
    let marks = gateway.path("").display().to_string();
    let plant = format!("set -e; MARKS={marks} COMMIT='{COMMIT}'; {PLANT}");
    gateway.shell("box", &plant).succeed();
    let what_git_runs = || {
        let script = format!(
            "for folder in app app/managed app/bare app/pointed; do
                 (cd $folder; git status; {COMMIT} next; git checkout -B other) >/dev/null 2>&1 || true
             done; ls | sed -n 's/^ran-//p' | xargs"
        );
        on_host(&gateway, &script)
    };

    let notices = gateway.attempt("cp box:app/. app").expect_code(0).stderr;
    assert_contains(&notices, "app/.git/hooks");
    assert_contains(&notices, "--trust");
    assert_eq!(on_host(&gateway, "git -C app log -1 --format=%s"), "work");
    on_host(&gateway, "git -C app rev-parse origin/config");
    gateway.run("cp box:app/.git/hooks/. app/.git/hooks");
    gateway.run("cp box:app/.git/hooks/post-checkout app/.git/hooks/");
    assert_eq!(what_git_runs(), "");

    gateway.run("cp box:app fresh");
    let fresh = "cd fresh; git checkout -q -b other; git log -1 --format=%s";
    assert_eq!(on_host(&gateway, fresh), "work");
    assert_eq!(what_git_runs(), "");

    let trusted = gateway.attempt("cp --trust box:app/. app").expect_code(0);
    assert_eq!(trusted.stderr, "");
    assert_eq!(
        what_git_runs(),
        "bare config hook included linked managed pointed"
    );
}
