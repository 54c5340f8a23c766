//! The presets, the examples and the JSON Schema in `policies/`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use postern_netpolicy::{Policy, Rules, run_tests};

use crate::{now, policy, refusal};

fn in_policies(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../policies")
        .join(name)
}

fn yaml_files(folder: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(in_policies(folder))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .filter(|path| {
            path.extension()
                .is_some_and(|extension| extension == "yaml")
        })
        .collect()
}

fn shipped() -> Vec<PathBuf> {
    [yaml_files("."), yaml_files("examples")].concat()
}

/// Each text with the schema's complaint about it, which is empty if it has none.
fn validate(texts: Vec<String>) -> Vec<(String, String)> {
    let input = tempfile::NamedTempFile::new().unwrap();
    serde_json::to_writer(&input, &texts).unwrap();
    let output = Command::new("/usr/bin/python3")
        .args(["-c", include_str!("validate.py")])
        .args([&in_policies("policy.schema.json"), input.path()])
        .output()
        .expect("install python3");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "needs python3-jsonschema and python3-yaml:\n{errors}"
    );
    let complaints: Vec<String> = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(complaints.len(), texts.len());
    texts.into_iter().zip(complaints).collect()
}

#[test]
fn every_shipped_policy_passes_its_own_tests_without_warnings() {
    for path in shipped() {
        let loaded = Policy::load(&path).unwrap_or_else(|error| panic!("{error}"));
        assert_eq!(loaded.warnings_at(now()), []);
        for rules in [
            Rules::from(policy(&loaded.document().to_string())),
            Rules::from(loaded),
        ] {
            let report = run_tests(&rules, now());
            assert!(
                report.passed >= 3 && report.failed == 0,
                "{}:\n{report}",
                path.display()
            );
        }
    }
}

#[test]
fn every_preset_is_built_in_and_carries_no_credential() {
    assert_eq!(Policy::preset_names().len(), yaml_files(".").len());
    for name in Policy::preset_names() {
        let preset = Policy::preset(name).unwrap();
        assert_eq!(preset.credentials().count(), 0);
        assert!(!preset.has_internal_rules());
    }
}

#[test]
fn the_schema_accepts_what_is_shipped_and_what_is_stored() {
    let mut texts = vec![
        format!("include: [{}]", Policy::preset_names().join(", ")),
        "{allow: a.test, deny: {host: 'https://b.test/', methods: GET, paths: /a}}".into(),
        "allow: ['2001:db8::/32', '2001:db8::1', {host: a.test, ports: [1, 5-9]}]".into(),
    ];
    for text in &texts {
        policy(text);
    }
    for path in shipped() {
        texts.push(fs::read_to_string(&path).unwrap());
        texts.push(Policy::load(&path).unwrap().document().to_string());
    }
    for (text, complaint) in validate(texts) {
        assert_eq!(complaint, "", "{text}");
    }
}

#[test]
fn the_schema_refuses_what_the_parser_refuses() {
    let texts = [
        "deny_otu: []",
        "default: block",
        "include: [opnai]",
        "allow: ['https://a.test/v1']",
        "allow: ['a.test:0']",
        "allow: ['api-*.test']",
        "allow: [{name: x}]",
        "allow: [{host: a.test, method: GET}]",
        "allow: [{host: a.test, methods: []}]",
        "allow: [{host: a.test, methods: [PSOT]}]",
        "allow: [{host: a.test, paths: [v1]}]",
        "allow: [{host: a.test, until: 2027-01-31}]",
        "allow: [{host: a.test, max_upload: lots}]",
        "allow: [{host: a.test, git: {}}]",
        "deny: [{host: a.test, internal: true}]",
        "credentials: {k: {secret: s}}",
        "credentials: {k: {secret: s, as: basic}}",
        "limits: {connections: 0}",
        "tests: [{allow: a.test, deny: a.test}]",
    ];
    for (text, complaint) in validate(texts.map(String::from).into()) {
        assert_ne!(
            complaint,
            "",
            "the schema accepts what gives:\n{}",
            refusal(&text)
        );
        assert!(Policy::parse("p", text.as_bytes()).is_err(), "{text}");
    }
}
