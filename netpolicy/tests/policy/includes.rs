use std::fs;

use postern_netpolicy::{Policy, PolicyError, Rules};

use crate::{assert_mentions, assert_verdicts, decide, refusal, rules};

/// Writes the files and loads the first.
fn load(files: &[(impl AsRef<str>, impl AsRef<str>)]) -> Result<Policy, PolicyError> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name.as_ref());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.as_ref()).unwrap();
    }
    std::os::unix::fs::symlink(files[0].0.as_ref(), folder.path().join("link.yaml")).unwrap();
    Policy::load(&folder.path().join(files[0].0.as_ref()))
}

#[test]
fn includes_bring_rules_credentials_and_limits_but_no_default_or_mode() {
    let policy = load(&[
        ("top.yaml", "{include: [openai, open, ./team/a.yaml], allow: [{host: k.test, credential: k}]}"),
        ("team/a.yaml", "{default: allow, mode: observe, include: b.yaml, allow: ['*.a.test']}"),
        ("team/b.yaml", "{deny: [x.a.test], limits: {connections: 5}, credentials: {k: {secret: s, as: bearer}}}"),
    ])
    .unwrap();
    assert_eq!(policy.warnings().len(), 2);
    for rules in [rules(&policy.document().to_string()), Rules::from(policy)] {
        assert_verdicts(
            &rules,
            &["api.openai.com:443", "y.a.test:443"],
            &["x.a.test:443", "other.test:443"],
        );
        assert_eq!(
            decide(&rules, "https://k.test/")
                .unwrap()
                .credential()
                .unwrap()
                .secret()
                .unwrap(),
            "s"
        );
        assert_eq!(rules.limits().connections, 5);
    }
}

#[test]
fn a_cycle_is_refused_also_behind_a_link() {
    for back in ["./top.yaml", "link.yaml"] {
        let error = load(&[
            ("top.yaml", "include: a.yaml"),
            ("a.yaml", &format!("\ninclude: {back}")),
        ]);
        assert_mentions(
            &error.unwrap_err().to_string(),
            &["a.yaml:2:10", "include cycle", "top.yaml -> "],
        );
    }
}

#[test]
fn a_file_included_many_times_is_read_once_and_depth_is_bounded() {
    let chain = |depth: usize| {
        let includes = |next: usize| format!("include: [{}]", format!("{next}.yaml, ").repeat(50));
        let text = |level| {
            if level == depth {
                "allow: a.test".into()
            } else {
                includes(level + 1)
            }
        };
        load(
            &(0..=depth)
                .map(|level| (format!("{level}.yaml"), text(level)))
                .collect::<Vec<_>>(),
        )
    };
    assert_eq!(chain(8).unwrap().rule_count(), 1);
    assert_mentions(chain(9).unwrap_err().message(), &["more than 8 deep"]);
}

#[test]
fn errors_name_the_included_file() {
    let error = |text| {
        let top = "{include: a.yaml, credentials: {k: {secret: s, as: bearer}}}";
        load(&[("top.yaml", top), ("a.yaml", text)])
            .unwrap_err()
            .to_string()
    };
    assert_mentions(&error("alow: []"), &["a.yaml:1:1", "`alow`"]);
    assert_mentions(
        &error("include: gone.yaml"),
        &["a.yaml:1:10", "cannot read", "gone.yaml"],
    );
    assert_mentions(&error("include: ./"), &["not a regular file"]);
    assert_mentions(
        &error("credentials: {k: {secret: t, as: bearer}}"),
        &["`k` is repeated", "a.yaml:1"],
    );
}

#[test]
fn a_document_cannot_include_a_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "allow: a.test").unwrap();
    assert_mentions(
        &refusal(format!("include: {}", file.path().display())),
        &["cannot be included here"],
    );
}
