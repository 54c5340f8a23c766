//! Git rules in the decision and in the tools.

use postern_netpolicy::{Layer, Record, diff, explain, learn_from};

use crate::{
    assert_mentions, assert_verdicts, decide, now, policy, refusal, rules, target, under_ceiling,
};

const AGENT: &str = "
allow:
  - {host: git.test, credential: git, git: {repos: [acme/app.git], push: ['agent/**', 'refs/tags/v*']}}
  - {host: git.test, git: {repos: ['oss/*']}}
credentials: {git: {secret: s, as: basic, username: x}}";

#[test]
fn a_rule_admits_its_repositories_and_refs_and_nothing_else_of_the_host() {
    for rules in [rules(AGENT), rules(&policy(AGENT).document().to_string())] {
        assert_verdicts(
            &rules,
            &[
                "GET https://git.test/acme/app/info/refs",
                "POST https://git.test/acme/app.git/git-upload-pack",
                "POST https://git.test/oss/any.git/git-upload-pack",
                "PUSH https://git.test/acme/app agent/fix/1",
                "PUSH https://git.test/acme/app.git/ refs/heads/agent/x",
                "PUSH https://git.test/acme/app refs/tags/v1",
            ],
            &[
                "PUSH https://git.test/acme/app main",
                "PUSH https://git.test/acme/app agentx",
                "PUSH https://git.test/acme/app :agent/x",
                "PUSH https://git.test/acme/app refs/tags/agent/x",
                "PUSH https://git.test/acme/app refs/heads/refs/tags/v1",
                "PUSH https://git.test/acme/app2 agent/x",
                "PUSH https://git.test/oss/any agent/x",
                "POST https://git.test/acme/app/git-receive-pack",
                "POST https://git.test/acme/app/git-receive-pac%6b",
                "POST https://git.test/acme/app/info/refs",
                "POST https://git.test/oss/a%2Fb/git-upload-pack",
                "GET https://git.test/acme/app/settings",
                "tcp://git.test:443",
            ],
        );
    }
}

#[test]
fn a_refused_push_says_why_and_its_suggestion_admits_only_that_ref() {
    let agent = rules(AGENT);
    for (push, why) in [
        (
            "PUSH https://git.test/acme/app main",
            "pushing only to agent/**, refs/tags/v*",
        ),
        (
            "PUSH https://git.test/acme/app :agent/x",
            "does not allow deleting",
        ),
        ("PUSH https://git.test/oss/lib main", "fetching only"),
    ] {
        let explanation = explain(&agent, push, now()).unwrap();
        assert_mentions(&explanation.to_string(), &[push, why]);
        let suggested = rules(&format!("allow: [{}]", explanation.suggestion.unwrap()));
        assert_verdicts(&suggested, &[push], &[&format!("{push}2")]);
    }
}

#[test]
fn a_ceiling_can_hold_every_policy_to_its_branches() {
    let ceiling = "default: allow\nallow: [{host: git.test, git: {repos: '**', push: 'agent/*'}}]";
    assert_verdicts(
        &under_ceiling("default: allow", ceiling),
        &["PUSH https://git.test/a/b/c.git agent/x"],
        &["PUSH https://git.test/a/b main"],
    );
}

#[test]
fn two_credentials_for_one_repository_are_refused() {
    let text = |second: &str| {
        format!(
            "allow:
               - {{host: git.test, credential: a, git: {{repos: 'acme/*'}}}}
               - {{host: git.test, credential: b, git: {{repos: {second}}}}}
credentials: {{a: {{secret: a, as: bearer}}, b: {{secret: b, as: bearer}}}}"
        )
    };
    assert_mentions(&refusal(text("acme/app")), &["overlapping rules"]);
    assert_eq!(policy(&text("other/app")).warnings_at(now()), []);
}

#[test]
fn diff_names_the_branches_that_open() {
    let wider = AGENT.replace("'agent/**'", "'agent/**', main");
    let changes = diff(&rules(AGENT), &rules(&wider), now()).to_string();
    assert_mentions(&changes, &["Opens:\n  git push to main in git.test:"]);
    assert!(
        !changes.contains("Closes") && !changes.contains("deletion"),
        "{changes}"
    );
}

#[test]
fn learning_keeps_a_push_to_the_refs_that_were_pushed() {
    let agent = rules(AGENT);
    let seen = [
        "GET https://git.test/acme/app.git/info/refs",
        "PUSH https://git.test/acme/app.git agent/one",
    ];
    let records =
        seen.map(|text| Record::of("sb", Layer::Http, &target(text), &decide(&agent, text)));
    let learned = rules(&learn_from(&records, Some(&agent)));
    assert_verdicts(
        &learned,
        &seen,
        &["PUSH https://git.test/acme/app.git agent/two"],
    );
    assert_eq!(
        decide(&learned, seen[1])
            .unwrap()
            .credential()
            .unwrap()
            .name,
        "git"
    );
}
