//! Work in unusual places arrives too, or else is not deleted.

use postern_harness::World;

use super::run;
use crate::support::{Developer, Run, assert_contains};

#[test]
fn work_arrives_wherever_git_has_put_it() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    developer.run("echo .trees >>.gitignore; git commit -qam second");
    let save = "git add -A 2>/dev/null; git commit -qm x";
    for (name, work) in [
        (
            "linked",
            format!("git init -q lib; cd lib; touch mark; {save}; cd ..; {save}"),
        ),
        (
            "nested",
            "git init -q 'a\"b'; git init -q 'a\"b/c'; touch 'a\"b/c/mark'".into(),
        ),
        (
            "tree",
            "git worktree add -q --detach .trees/a; touch .trees/a/mark".into(),
        ),
        (
            "gone",
            format!("git worktree add -q --detach /tmp/a; cd /tmp/a; touch mark; {save}"),
        ),
        (
            "stash",
            "touch mark; git add .; git stash -q; touch other; git add .; git stash -q".into(),
        ),
        (
            "tag",
            format!("touch mark; {save}; git tag -am v1 v1; git reset -q --hard HEAD~"),
        ),
        (
            "anew",
            format!(
                "rm -rf .git; git init -qb a; {save}; git switch -qc b; touch mark; {save}; git switch -q a"
            ),
        ),
        (
            "locked",
            "touch mark .git/HEAD.lock .git/packed-refs.lock".into(),
        ),
    ] {
        run(&developer, &format!("--name {name} --rm"), &work);
        let branches = format!("git branch --list --format='%(refname)' 'postern/{name}*'");
        let files = developer.run(&format!(
            "{branches} | xargs -n 1 git ls-tree -r --name-only"
        ));
        assert_contains(&files, "mark");
    }
    assert_eq!(developer.run("postern runs --json"), "[]");

    let merge = format!(
        "git switch -qc b; touch b; {save}; git switch -q -; git merge -q --no-ff --no-commit b"
    );
    run(&developer, "--name merge", &merge);
    assert_eq!(
        developer.run("git rev-list --count --merges postern/merge"),
        "1"
    );
    assert_eq!(developer.run("git branch --list 'postern/merge+*'"), "");
}

#[test]
fn a_run_gets_its_branch_though_another_holds_the_same_commit() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    let same_second =
        "export GIT_AUTHOR_DATE='@1700000000 +0000' GIT_COMMITTER_DATE='@1700000000 +0000'
        touch mark; git add .; git commit -qm same";
    for (name, work) in [
        ("one", same_second),
        ("two", same_second),
        ("merged", "git merge -q --ff-only side"),
    ] {
        let (_, said) = run(&developer, &format!("--name {name}"), work);
        assert_contains(&said, &format!("the work is on the branch postern/{name}"));
        developer.run("git branch -f side postern/one");
    }
    let tips = "git rev-parse postern/one postern/two postern/merged | uniq | wc -l";
    assert_eq!(developer.run(tips), "1");

    for name in ["three", "four"] {
        let work = format!("git switch -qc idea; touch idea; {same_second}; git switch -q -");
        run(&developer, &format!("--name {name}"), &work);
        developer.run(&format!("git show postern/{name}+idea:idea"));
    }

    developer.run("git branch -qD postern/two");

    assert_contains(&run(&developer, "--name two", "true").1, "no new work");
    assert_eq!(developer.run("git branch --list postern/two"), "");
}

#[test]
fn work_that_cannot_arrive_is_deleted_only_on_request() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    developer.run(
        "git clone -q . ../lib; for name in absent present; do
             git -c protocol.file.allow=always submodule -q add ../lib $name; done
         git commit -qm second; git submodule -q deinit absent",
    );
    let (_, said) = run(&developer, "--name kept --rm", "touch absent/mark");
    assert_contains(&said, "absent has no place in your repository");
    assert_contains(&said, "--discard");
    run(
        &developer,
        "--name removed --rm",
        "git rm -qf present; rm -rf present",
    );
    developer
        .confined("run --name broken --rm", "rm -rf .git")
        .finish()
        .expect_code(125);
    assert_eq!(
        developer.run("postern runs | cut -d ' ' -f 1 | xargs"),
        "NAME broken kept"
    );
    developer.run("cd; postern run --name broken --discard; postern run --name kept --discard");
    assert_eq!(developer.run("postern runs --json"), "[]");
}

#[test]
fn delivery_copes_with_what_the_user_does_meanwhile() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    run(&developer, "--name x", "touch a");
    developer.run(
        "git switch -q postern/x; GIT_SEQUENCE_EDITOR='sed -i s/pick/edit/' git rebase -qi main",
    );
    run(&developer, "--name x", "touch b");
    developer.run("git rebase --abort; git switch -q main");
    assert_eq!(
        developer.run("git diff --name-only main postern/x+2"),
        "a\nb"
    );

    developer.run("git branch -qD postern/x+2; git branch -f postern/x main; mv ../app ../moved");
    developer.run("cd moved; postern run --name x --rm");
    assert_eq!(
        developer.run("git -C moved diff --name-only main postern/x"),
        "a\nb"
    );
}

#[test]
fn the_user_hears_what_the_copy_and_the_branch_do_not_show() {
    let world = World::start().unwrap();
    let developer = Developer::with_repository(&world);
    developer.run(
        r"printf 'a\r\n' >old.txt; mkdir in out; touch in/a out/a; git add .; git commit -qm second
        printf '*.txt text\n*.key filter=crypt\n' >.gitattributes; git add .gitattributes; git commit -qm third
        touch -d yesterday old.txt; git update-index --assume-unchanged old.txt",
    );
    let (_, said) = run(&developer, "", "sleep 1; touch old.txt");
    assert_contains(&said, "it has no new work");
    assert_contains(&said, "no filter runs in the copy");

    developer.run("git sparse-checkout set in; git init -q tool; echo decoy >tool/.env; touch own");
    let (seen, said) = run(
        &developer,
        "--name x",
        "grep -rs decoy .; mkdir docs; touch docs/new.key",
    );
    assert_eq!(seen, "");
    for part in [
        "the copy lacks tool/",
        "your uncommitted changes to own",
        "no filter has run on docs/new.key",
    ] {
        assert_contains(&said, part);
    }
    assert_eq!(
        developer.run("git diff --name-only main postern/x"),
        "docs/new.key\nown"
    );
}
