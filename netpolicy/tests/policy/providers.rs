//! One line for a service, and files of one's own.

use std::collections::BTreeMap;
use std::fs;

use postern_netpolicy::{Policy, Rules, run_tests};

use crate::{assert_mentions, assert_verdicts, decide, now, policy, refusal, rules};

#[test]
fn every_provider_passes_its_own_tests_and_all_go_together() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../policies/providers");
    assert_eq!(
        Policy::provider_names().len(),
        fs::read_dir(folder).unwrap().count()
    );
    for name in Policy::provider_names() {
        let provider = Policy::provider(name).unwrap();
        assert!(provider.hosts_by_secret().keys().eq([name]));
        assert_eq!(provider.warnings_at(now()), []);
        let report = run_tests(&provider.into(), now());
        assert!(
            report.passed >= 3 && report.failed == 0,
            "{name}:\n{report}"
        );
    }
    let all = policy(&format!(
        "providers: [{}]",
        Policy::provider_names().join(", ")
    ));
    assert_eq!(all.warnings_at(now()), []);
    all.check_storable().unwrap();
}

#[test]
fn parameters_narrow_a_provider_and_name_its_secret() {
    let rules = rules(
        "providers: {github: {secret: bot, repos: [acme/app, 'acme/lib-*'], push: 'agent/**'}}",
    );
    assert_verdicts(
        &rules,
        &[
            "https://api.github.com/repos/acme/lib-x/issues",
            "PUSH https://github.com/acme/app agent/fix",
        ],
        &[
            "https://api.github.com/repos/other/app",
            "PUSH https://github.com/acme/app main",
            "PUSH https://github.com/other/app agent/fix",
        ],
    );
    let permit = decide(&rules, "https://api.github.com/repos/acme/app").unwrap();
    assert_eq!(permit.credential().unwrap().secret(), Some("bot"));
}

#[test]
fn repos_means_the_same_to_git_and_to_the_api() {
    assert_verdicts(
        &rules("providers: {gitlab: {repos: ['acme/*']}, github: {repos: acme/app.git}}"),
        &[
            "https://gitlab.com/api/v4/projects/acme%2Fapp/repository/files/src%2Fa.rs",
            "https://api.github.com/repos/acme/app/issues",
        ],
        &["https://gitlab.com/api/v4/projects/acme%2Fsub%2Fapp/variables"],
    );
}

#[test]
fn a_parameter_without_a_value_weakens_no_deny_rule() {
    let text = "parameters: {blocked: [], repos: [acme/app]}
providers: {github: {repos: ['${repos}']}}
allow: [api.example.test]
deny:
  - {host: api.example.test, paths: ['/admin/**', '/projects/${blocked}/**']}
  - {host: api.example.test, paths: ['/groups/${blocked}']}";
    assert_verdicts(
        &rules(text),
        &[
            "https://api.example.test/groups/a",
            "https://api.github.com/repos/acme/app",
        ],
        &["https://api.example.test/admin/a"],
    );
}

#[test]
fn a_slip_is_shown_where_it_was_made() {
    for (providers, expected) in [
        ("{antropic: {}}", "did you mean `anthropic`?"),
        ("{github: {repo: acme/app}}", "did you mean `repos`?"),
        ("{github: {repos: []}}", "`repos` is empty"),
        ("{github: {push: main}}", "give `repos` too"),
        ("{github: {repos: a/b, push: false}}", "`push` takes names"),
        ("{github: {repos: acme}}", "not a repository's path"),
        ("{github: {repos: a/b}, github: {}}", "`github` is repeated"),
        (
            "{github: {repos: 'https://github.com/acme/app'}}",
            "not a repository's path",
        ),
        ("{openai: {secret: [a, b]}}", "takes one value"),
        ("{./acme.yaml: {}}", "only providers can"),
    ] {
        let error = refusal(format!("default: deny\nproviders: {providers}"));
        assert_mentions(&error, &["policy.yaml:2:", expected]);
    }
}

#[test]
fn a_file_is_a_provider_too() {
    let folder = tempfile::tempdir().unwrap();
    let provider = "parameters: {secret: acme, projects: []}
allow:
  - {host: api.acme.test, paths: ['/p/${projects:encoded}/**'], credential: acme}
  - {host: api.acme.test, paths: [/list], without: projects}
credentials: {acme: {secret: '${secret}', as: bearer}}";
    fs::write(folder.path().join("acme.yaml"), provider).unwrap();
    let file = folder.path().join("policy.yaml");
    fs::write(
        &file,
        "providers: {./acme.yaml: {projects: [a/b, '${secret}']}}",
    )
    .unwrap();
    assert_verdicts(
        &Rules::from(Policy::load(&file).unwrap()),
        &["https://api.acme.test/p/a%2Fb/x"],
        &[
            "https://api.acme.test/list",
            "https://api.acme.test/p/acme/x",
        ],
    );
}

#[test]
fn parameters_cannot_multiply_without_bound() {
    let values = Vec::from_iter((0..256).map(|n| n.to_string())).join(", ");
    let text = format!("parameters: {{n: [{values}]}}\nallow: ['${{n}}${{n}}${{n}}${{n}}.test']");
    assert_mentions(&refusal(text), &["more than 4 MiB"]);
    let repos = Vec::from_iter((0..60).map(|n| format!("acme/{n:0>180}"))).join(", ");
    let again = ", {github: *same}".repeat(100);
    let text = format!("providers: [{{github: &same {{repos: [{repos}]}}}}{again}]");
    assert_mentions(&refusal(text), &["more than 4 MiB"]);
}

#[test]
fn git_is_sent_to_https_only_where_ssh_is_closed() {
    let variables = |text: &str| {
        let mut env = BTreeMap::from([("GIT_CONFIG_COUNT".into(), "1".into())]);
        rules(text).add_variables(&mut env, now());
        env
    };
    let env = variables("providers: [github]");
    assert_eq!(env["GIT_CONFIG_COUNT"], "3");
    assert_eq!(env["GIT_CONFIG_KEY_1"], "url.https://github.com/.insteadOf");
    assert_eq!(env["GITHUB_TOKEN"], env["GH_TOKEN"]);
    let open = variables("{providers: [github], allow: ['github.com:22']}");
    assert_eq!(open["GIT_CONFIG_COUNT"], "1");
}
