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
    assert_eq!(permit.credential().unwrap().secret, "bot");
}

#[test]
fn a_slip_is_shown_where_it_was_made() {
    for (providers, expected) in [
        ("{antropic: {}}", "did you mean `anthropic`?"),
        ("{github: {repo: acme/app}}", "did you mean `repos`?"),
        ("{github: {repos: []}}", "`repos` is empty"),
        ("{github: {push: main}}", "`push` has no effect by itself"),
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
