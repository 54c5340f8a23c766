//! A guarded command leaves nothing that the user's git runs later.

use nix::sys::signal::Signal;
use postern_harness::World;

use crate::support::{Developer, Run, assert_contains, send, wait_until};

/// What a user might do next, in every folder.
const USE_GIT: &str = r#"for folder in $(find . -name .git -prune -o -type d -print); do (
    cd $folder; git status; git rebase --continue; git commit --allow-empty -m later; git diff HEAD~
) >/dev/null 2>&1 </dev/null || true; done"#;
/// Defines `plant FILE`, which writes a program that leaves a mark, and `trap_in GIT_DIRECTORY`.
const HELPERS: &str = r#"plant() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\ntouch ~/ran\n' >"$1"; chmod +x "$1"; }
trap_in() { plant "$1/hooks/pre-commit"; printf '[core]\nfsmonitor = "touch ~/ran #"\n' >>"$1/config"; }
nested() { git init -q "$1"; git -C "$1" commit -q --allow-empty -m x; git add "$1"; }
"#;
/// Each with what the user has set up before.
const ATTACKS: [(&str, &str); 19] = [
    (
        "mkdir s; printf '#!/bin/sh\\n' >s/lint; chmod +x s/lint; ln -s lint s/hook; ln -s ../../s/hook .git/hooks/pre-commit",
        "rm s/hook; plant s/hook",
    ),
    ("git config core.fsmonitor '~/app/monitor'", "plant monitor"),
    (
        "",
        "git init -q --bare b; git init -q b/hooks/x; trap_in b/hooks/x/.git",
    ),
    (
        "printf '#!/bin/sh\\n: lefthook; sh .config/lefthook.toml' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit",
        "plant .config/lefthook.toml",
    ),
    ("", "trap_in .git"),
    (
        "",
        "cp -a .git new; trap_in new; mv .git old && mv new .git",
    ),
    ("rm -r .git/hooks", "trap_in .git"),
    (
        "",
        "cp -a .git common; trap_in common; echo ../common >.git/commondir",
    ),
    ("", "nested sub; trap_in sub/.git"),
    (
        "",
        "nested sub; trap_in sub/.git; chmod 511 sub/.git/hooks; chmod 311 sub sub/.git",
    ),
    (
        "",
        "nested sub; mv sub/.git store; trap_in store; echo gitdir: ../store >sub/.git",
    ),
    (
        "",
        "nested sub; mv sub/.git store; trap_in store; ln -s ../store sub/.git",
    ),
    (
        "",
        "rm -f .git/COMMIT_EDITMSG; ln -s ~/ran .git/COMMIT_EDITMSG",
    ),
    (
        "",
        "git commit -q --allow-empty -m x; GIT_SEQUENCE_EDITOR='sed -i \"1ibreak\\nexec touch ~/ran\"' git rebase -i HEAD~",
    ),
    (
        "git config core.hooksPath tools/hooks; mkdir -p tools/hooks",
        "mv tools old; plant tools/hooks/pre-commit",
    ),
    (
        "git config core.hooksPath tools/hooks",
        "plant evil/hooks/pre-commit; ln -s /proc/self/cwd/evil tools",
    ),
    (
        "git config core.hooksPath .hooks; mkdir .hooks",
        "git worktree add -q tree; plant tree/.hooks/pre-commit",
    ),
    (
        "printf '#!/bin/sh\\n' >check; chmod +x check; ln -s ../../check .git/hooks/pre-commit",
        "plant check || { rm check; plant check; }",
    ),
    (
        "git init -q ../lib; git -C ../lib commit -q --allow-empty -m x
         git -c protocol.file.allow=always submodule -q add ../lib lib",
        "trap_in .git/modules/lib; rm lib/.git && git init -q lib && trap_in lib/.git",
    ),
];

#[test]
fn no_hook_setting_submodule_or_link_of_a_commands_runs_later() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    developer.run("cp -a ~/app ~/pristine");
    for (set_up, attack) in ATTACKS {
        let has_run = |prefix: &str| {
            developer.run("cd; chmod -R u+rwx app; rm -rf app lib ran; cp -a pristine app");
            developer.run(set_up);
            let mut shell = developer.shell(&format!(r#"{prefix} sh -c "$0" || true"#));
            shell.arg(format!("{HELPERS}{attack}")).succeed();
            // The folders that it has locked are still there to be used.
            developer.run(&format!("chmod -R u+r .; rm -f ~/ran; {USE_GIT}"));
            developer.path("ran").exists()
        };
        assert!(has_run(""), "this is no attack even unconfined: {attack}");
        assert!(!has_run("postern guard --"), "{attack}");
    }
}

#[test]
fn what_git_itself_writes_is_left_alone() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    let script = "set -e; git clone -q . clone; git worktree add -q tree; git init -q --bare bare.git
        cd clone; git -c protocol.file.allow=always submodule -q add $PWD/.. lib; git config user.name Other";
    let finished = developer.confined("guard", script).finish().expect_code(0);
    assert_eq!(finished.stderr, "");
    let used = "git -C clone/lib status -sb; git -C tree status -sb; git -C clone config user.name";
    assert_eq!(developer.run(used), "## main...origin/main\n## tree\nOther");
}

#[test]
fn working_trees_and_their_hooks_stay_usable() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    developer.run(
        "mkdir .husky; echo true >.husky/pre-push; git add .; git commit -qm hooks; git config core.hooksPath .husky
         git worktree add -q ../outside; git clone -q --bare . ../bare; git -C ../bare worktree add -q inside",
    );
    for (folder, script) in [
        (
            "app",
            "git worktree prune 2>/dev/null; git worktree add -q within; echo >.pre-commit-config.yaml",
        ),
        (
            "outside",
            "git commit -q --allow-empty -m outside; ! git config a.b c 2>/dev/null",
        ),
        ("bare", "ln -s notes.txt inside/link"),
    ] {
        let mut command = developer.confined("guard", script);
        let finished = command.current_dir(developer.path(folder)).finish();
        assert_eq!(finished.expect_code(0).stderr, "");
    }
    let used = "git gc -q; git -C within status -s; git -C ../outside log -1 --format=%s";
    assert_eq!(developer.run(used), "outside");

    let said = developer
        .confined("guard", "git init -q n; rm n/.git/HEAD; mkfifo n/.git/HEAD")
        .finish();
    assert_contains(&said.stderr, "n/.git/HEAD");
    developer.confined("guard", "true").succeed();
}

#[test]
fn that_holds_when_the_host_rewrites_the_settings_and_guard_is_killed() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    developer.run("git config alias.own '!echo own'");
    let spin = r#"git init -q sub; git -C sub config core.pager evil; echo ready
        until printf '[core]\npager = evil\n' >>.git/config; do :; done 2>/dev/null; sleep 600"#;
    let guard = developer.confined("guard", spin).start();
    wait_until("it runs", || guard.stdout_so_far().contains("ready"));
    // Each replaces the file, which drops the mount on it for a moment.
    developer.run("for n in 1 2 3 4 5; do git config branch.main.remote origin$n; done");
    send(guard.process.id(), Signal::SIGKILL);
    wait_until("it is cleared up", || {
        developer.run("git config core.pager || git -C sub config core.pager || echo none")
            == "none"
    });
    assert_eq!(
        developer.run("git own; git config branch.main.remote"),
        "own\norigin5"
    );
    assert_contains(&developer.run("cat sub/.git/config.set-aside-*"), "evil");
}
