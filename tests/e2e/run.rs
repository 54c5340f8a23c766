//! `postern run`: the copy that a command gets, and the branch that comes back.

mod leftovers;
mod policies;

use postern_harness::World;

use crate::support::{Developer, Run, assert_contains, wait_until};

/// Everything of the user's that a run must leave as it is.
pub const FINGERPRINT: &str =
    "find . -path ./.git -prune -o -type f -print | sort | xargs sha256sum
    sha256sum .git/index .git/config .git/HEAD; ls .git .git/hooks; git rev-parse main";

fn run(developer: &Developer, flags: &str, script: &str) -> (String, String) {
    let flags = format!("run --native --policy none {flags}");
    let finished = developer
        .confined(flags.trim(), script)
        .finish()
        .expect_code(0);
    (finished.stdout.trim_end().to_owned(), finished.stderr)
}

#[test]
fn the_copy_has_history_and_uncommitted_changes_but_nothing_ignored_and_no_credential() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    developer.run(
        "git tag v1; git branch side; mkdir sub; touch sub/kept gone; git add .; git commit -qm second
         git remote add origin https://dev:decoy-token@git.example.test/acme/app.git
         git config http.extraHeader 'Authorization: decoy-header'
         echo decoy-in-stash >stashed; git stash -q --include-untracked
         git add -f .env; git reset -q
         mkdir -p ~/.config/git; echo own >~/.config/git/ignore; echo local >>.git/info/exclude
         echo decoy-own >own; echo decoy-local >local; ln -s ~/.ssh link
         echo edited >>notes.txt; echo staged >staged; git add staged; echo new >new; rm gone
         printf '#!/bin/sh\\ntouch ~/ran' >.git/hooks/reference-transaction; chmod +x .git/hooks/r*n",
    );
    let before = developer.run(FINGERPRINT);
    let look = "pwd; cd ..; git status --short --branch; git log --format='%s %D'; git remote get-url origin
        git fsck --no-dangling --no-progress; git cat-file --batch-all-objects --batch | grep -a decoy
        grep -rs decoy . ~; echo agent >>notes.txt";
    let mut command = developer.confined("run --name look", look);
    let finished = command
        .current_dir(developer.path("app/sub"))
        .finish()
        .expect_code(0);
    let expected = format!(
        "{}\n## postern/look\n D gone\n A link\n A new\n M notes.txt\n A staged\n\
         second HEAD -> postern/look, main\nfirst tag: v1, side\nhttps://git.example.test/acme/app.git\n",
        developer.path("app/sub").display()
    );
    assert_eq!(finished.stdout, expected, "{}", finished.stderr);
    assert_contains(
        &finished.stderr,
        "the branch postern/look\n notes.txt | 1 +\n 1 file changed",
    );
    assert_eq!(
        developer.run("git show postern/look:notes.txt"),
        "first\nedited\nagent"
    );
    assert_eq!(developer.run(FINGERPRINT), before);
    assert!(!developer.path("ran").exists());
}

#[test]
fn commits_and_leftovers_arrive_whatever_the_exit_code() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    let work =
        "git switch -qc experiment; touch tried; git add .; git commit -qm tried; git switch -q -
        echo one >one; git add one; git commit -qm one; touch 'left over' .env .git/index.lock
        git init -q nested; echo inner >nested/file; sleep 600 & exit 3";
    let said = developer
        .confined("run --rm", work)
        .finish()
        .expect_code(3)
        .stderr;
    assert_contains(&said, "run-1 runs confined on this host, not in a VM");
    let log = developer.run("git log --format='%an: %s' --name-only main..postern/run-1");
    let expected = "Dev Eloper: Add what was left uncommitted\n\nleft over\nnested/file\nDev Eloper: one\n\none";
    assert_eq!(log, expected);
    assert_eq!(
        developer.run("git log -1 --format=%s postern/run-1+experiment"),
        "tried"
    );
    assert_eq!(
        developer.run("git fsck --no-progress --strict; postern runs --json"),
        "[]"
    );

    developer.run("echo edited >>notes.txt");
    assert_contains(&run(&developer, "", "true").1, "it has no new work");
    assert_eq!(developer.run("git branch --list postern/run-2"), "");
    assert_contains(&developer.run("postern runs"), "run-2  native");
    developer
        .attempt("postern run -- no-such-program")
        .expect_code(127);
}

#[test]
fn a_name_resumes_and_no_commit_of_the_users_or_the_agents_is_lost() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    let commit = |name: &str| format!("touch {name}; git add .; git commit -qm {name}");
    let subjects = |branch: &str| {
        developer.run(&format!(
            "git log --format=%s main..postern/{branch} | xargs"
        ))
    };
    run(
        &developer,
        "--name fix",
        &format!("echo remembered >~/history; {}", commit("a")),
    );
    developer.run(&format!(
        "git switch -q postern/fix; {}; git switch -q main",
        commit("users")
    ));
    let (seen, _) = run(
        &developer,
        "--name fix",
        &format!("cat ~/history; {}", commit("b")),
    );
    assert_eq!((&*seen, &*subjects("fix")), ("remembered", "b users a"));

    developer.run("git switch -q postern/fix");
    let (_, said) = run(&developer, "--name fix", &commit("c"));
    assert_contains(&said, "postern/fix is in use");
    assert_eq!(developer.run("git status --short; git switch -q main"), "");
    run(
        &developer,
        "--name fix",
        "git commit -q --amend -m amended; mkdir -p ~/a/b; chmod 0 ~/a",
    );
    let all = ["fix", "fix+2"].map(subjects);
    assert_eq!(all, ["amended b users a", "c b users a"]);

    developer.run("git branch -qD postern/fix postern/fix+2; git reflog expire --all --expire=now; git gc -q --prune=now");
    developer.run("postern run --name fix --rm");
    assert_eq!(subjects("fix"), "amended b users a");
    assert_eq!(developer.run("ls ~/.local/state/postern/runs"), "");
}

#[test]
fn runs_go_on_side_by_side_and_one_that_was_killed_keeps_its_work() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    let start = |name: &str| {
        let script = format!("touch {name}; echo ready; sleep 600");
        developer.confined("run --policy none", &script).start()
    };
    let [mut ended, mut killed] = ["ended", "killed"].map(|name| {
        let started = start(name);
        wait_until("it runs", || started.stdout_so_far().contains("ready"));
        started
    });
    let refused = developer
        .attempt("postern run --name run-1 -- true")
        .expect_code(125);
    assert_contains(&refused.stderr, "going on in another terminal");
    ended.process.terminate().unwrap();
    ended.finish().expect_code(143);
    killed.process.kill().unwrap();
    killed.finish();
    developer.run("postern run --name run-2");
    for (run, file) in [("run-1", "ended"), ("run-2", "killed")] {
        assert_eq!(
            developer.run(&format!("git diff --name-only main postern/{run}")),
            file
        );
    }
}

#[test]
fn a_hostile_copy_runs_nothing_on_the_host_and_its_bad_objects_are_refused() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    developer.run("git config core.hooksPath .hooks");
    let mark = format!("touch {}", developer.path("ran").display());
    let traps = format!(
        r#"mkdir .hooks .git/hooks; printf '#!/bin/sh\n{mark}' >.hooks/post-checkout; chmod +x .hooks/*
        cp .hooks/post-checkout .git/hooks/reference-transaction; echo '* filter=x diff=x' >.gitattributes
        for key in core.fsmonitor filter.x.clean diff.x.command uploadpack.packObjectsHook; do
            git config $key '{mark}; cat'; done; touch "$(printf '\033[2Jname')""#
    );
    let (_, said) = run(&developer, "--name traps", &traps);
    assert_contains(
        &said,
        "it changes .hooks/post-checkout, which git runs here",
    );
    assert!(
        !said.contains('\x1b') && !developer.path("ran").exists(),
        "{said}"
    );

    let objects = "git count-objects -v; ls .git/objects/pack; git for-each-ref";
    let before = developer.run(objects);
    for (entry, content, cause) in [
        ("100644 blob %s\\t.GIT", "x", "hasDotgit"),
        ("120000 blob %s\\t.gitmodules", "x", "gitmodulesSymlink"),
        (
            "100644 blob %s\\t.gitmodules",
            "[submodule \"../../x\"]\npath = x",
            "gitmodulesName",
        ),
    ] {
        let forge = format!(
            "tree=$(printf '{entry}\\n' $(echo '{content}' | git hash-object -w --stdin) | git mktree)
             git branch bad $(git commit-tree -p HEAD -m bad $tree)"
        );
        let refused = developer
            .confined("run --rm", &forge)
            .finish()
            .expect_code(125);
        assert_contains(&refused.stderr, cause);
        assert_eq!(developer.run(objects), before);
    }
    // Work that has not arrived is not deleted.
    assert_contains(&developer.run("postern runs"), "run-3");
    developer
        .confined("run --name run-3 --rm", "git branch -D bad")
        .succeed();
}

#[test]
fn submodules_and_unusual_repositories_come_and_go_whole() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    developer.run(
        "git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib vendor/lib
         git commit -qm second; echo uncommitted >>vendor/lib/notes.txt",
    );
    let (seen, said) = run(
        &developer,
        "--name sub",
        "cd vendor/lib; cat notes.txt; touch added",
    );
    assert_eq!(seen, "first\nuncommitted");
    assert_contains(&said, "postern/sub of vendor/lib");
    let linked = developer.run("git rev-parse postern/sub:vendor/lib");
    assert_eq!(
        developer.run("git -C vendor/lib rev-parse postern/sub"),
        linked
    );

    developer.run("git config uploadpack.allowFilter true");
    for (name, make) in [
        ("empty", "git init -q $0; echo first >$0/notes.txt"),
        ("shallow", "git clone -q --depth 1 file://$HOME/app $0"),
        (
            "partial",
            "git clone -q --filter=blob:none --sparse file://$HOME/app $0",
        ),
        ("linked", "git -C app worktree add -q --detach ../$0"),
        (
            "sha256",
            "git init -q --object-format=sha256 $0; cd $0; echo first >notes.txt; git add .; git commit -qm x",
        ),
        ("odd", "git clone -q app 'a: \"b\"'; ln -s 'a: \"b\"' $0"),
    ] {
        developer.shell(&format!("cd; {make}")).arg(name).succeed();
        let script = format!(
            "cd ~/{name}; postern run --name {name} -- sh -c 'echo agent >>notes.txt'; git show postern/{name}:notes.txt"
        );
        assert_eq!(developer.run(&script), "first\nagent", "{name}");
    }
}

#[test]
fn an_agent_is_a_file_that_says_how_to_install_start_and_resume_it() {
    const AGENT: &str = r#"version = 1
program = "greeter"
args = ["--own"]
provider = "openai"
install = "npm install --global greeting && mkdir -p ~/.agent/bin && install ~/app/launcher ~/.agent/bin/greeter"
history = "sessions/*"
resume = "--go on"
env = {MOOD = "calm"}
files = {"settings/folder" = "${folder}"}"#;
    const PROGRAM: &str = r#"#!/bin/sh
node -r ~/.agent/lib/node_modules/greeting -e ''
echo "$* | $MOOD $OPENAI_API_KEY $(cat ~/settings/folder)"; mkdir -p ~/sessions; touch ~/sessions/1"#;
    let world = World::start().unwrap();
    let _registries = crate::support::Registries::start(&world, None);
    let developer = Developer::with_repository(&world);
    developer.write(".npmrc", "registry=https://npm.example.test/");
    developer.write(".config/postern/agents/own.toml", AGENT);
    developer.write("app/launcher", PROGRAM);
    let refused = developer.attempt("postern run own").expect_code(125);
    assert_contains(&refused.stderr, "postern secret set openai");
    developer.run("echo made-up-key-of-some-length | postern secret set openai");

    let rest = format!("calm postern-placeholder {:?}", developer.path("app"));
    let first = developer.attempt("postern run own").expect_code(0);
    assert_contains(&first.stderr, "installing greeter");
    assert_eq!(first.stdout, format!("hello from npm\n--own | {rest}\n"));
    for (arguments, expected) in [
        ("", "--own --go on"),
        ("-p --rm -- x", "--own -p --rm -- x"),
    ] {
        let again = developer.attempt(&format!("postern run --name own-1 own {arguments}"));
        assert_contains(&again.stdout, &format!("{expected} | {rest}"));
        assert!(!again.stderr.contains("installing"), "{}", again.stderr);
    }
}

#[test]
fn what_cannot_work_is_refused_with_its_remedy() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    run(&developer, "--name taken", "true");
    for (script, remedy) in [
        ("cd; postern run claude", "needs a git repository"),
        ("postern run cluade", "claude, codex, gemini, opencode"),
        ("postern run --name a..b -- true", "another --name"),
        ("postern run --name nothing", "`postern runs`"),
        ("postern run --name taken --vm -- true", "is native"),
        (
            "git init -q ../other; cd ../other; postern run --name taken -- true",
            "belongs to",
        ),
        ("git branch postern; postern run -- true", "rename"),
    ] {
        assert_contains(&developer.attempt(script).expect_code(125).stderr, remedy);
    }
    assert_eq!(developer.run("ls ~/.local/state/postern/runs"), "taken");
}
