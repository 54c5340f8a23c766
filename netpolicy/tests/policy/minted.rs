//! Credentials that buy a token or log in, as files state them.

use postern_netpolicy::{CredentialKind, run_tests};

use crate::{assert_mentions, assert_verdicts, decide, now, policy, refusal, rules};

const KINDS: &str = r#"
allow:
  - {host: github.com, credential: app}
  - {host: "*.googleapis.com", credential: google}
  - {host: s3.amazonaws.com, credential: role}
  - {host: api.example.com, credential: me}
credentials:
  app: {secret: app, as: github-app, app_id: 1, installation_id: 2, repositories: [app], permissions: {contents: write}}
  server: {secret: app, as: github-app, app_id: Iv1.a, installation_id: 2, repositories: "acme/*", permissions: ["pull-requests:read"], api_url: "https://git.example.com/api/v3/", internal: true}
  google: {secret: google, as: gcp, project: shop}
  federated: {as: gcp, identity: true, workload_provider: //iam.googleapis.com/projects/1/x/providers/a, service_account: a@b.test}
  role: {secret: aws, as: aws, access_key_id: ID, session_token: session, role_arn: "arn:aws:iam::1:role/a", external_id: 7, region: eu-west-1}
  web: {as: aws, identity: true, identity_audience: other, role_arn: "arn:aws:iam::1:role/a"}
  me: {as: identity, audience: "https://api.example.com"}
  named: {as: identity, audience: vault, header: X-Token}
  exchanged: {as: oauth2, identity: true, grant: token_exchange, token_url: "https://id.example.com/t"}
  db: {secret: db, as: postgres, username: app, database: shop}
"#;
const DATABASE: &str =
    "credentials: {db: {secret: db, as: postgres, username: app, database: shop}}";

#[test]
fn every_kind_survives_being_stored_and_says_where_its_secrets_go() {
    let written = policy(KINDS);
    let stored = policy(&written.document().to_string());
    assert_eq!(written.credentials().count(), 10);
    assert!(written.credentials().eq(stored.credentials()));
    assert!(stored.has_internal_rules());
    let hosts = stored.hosts_by_secret().into_iter();
    let hosts = hosts.map(|(name, hosts)| format!("{name}: {}", Vec::from_iter(hosts).join(" ")));
    assert_eq!(
        Vec::from_iter(hosts),
        [
            "app: api.github.com github.com",
            "aws: s3.amazonaws.com sts.eu-west-1.amazonaws.com",
            "google: *.googleapis.com oauth2.googleapis.com",
            "session: sts.eu-west-1.amazonaws.com",
        ]
    );
}

#[test]
fn a_slip_gets_its_fix() {
    let app = "secret: s, as: github-app, app_id: 1, installation_id";
    let oauth = "as: oauth2, token_url: 'https://a.test', grant";
    for (keys, expected) in [
        (
            &*format!("{app}: 2, permissions: {{a: read}}"),
            "always narrowed",
        ),
        (&format!("{app}: 2, repositories: a"), "always narrowed"),
        (
            &format!("{app}: 2, repositories: [], permissions: {{a: read}}"),
            "always narrowed",
        ),
        (
            &format!("{app}: 2, repositories: a, permissions: {{}}"),
            "1 to 100",
        ),
        (
            &format!("{app}: 2, repositories: a, permissions: {{a: all}}"),
            "`read`, `write`",
        ),
        (
            &format!("{app}: 2, repositories: 'a/b-*', permissions: {{a: read}}"),
            "whole name",
        ),
        (
            &format!("{app}: ../2, repositories: a, permissions: {{a: read}}"),
            "not a number",
        ),
        (
            &format!("secret: s, {oauth}: jwt_bearer"),
            "needs `identity: true`",
        ),
        (
            &format!("identity: true, {oauth}: refresh_token"),
            "refresh token",
        ),
        ("secret: s, as: identity, audience: a", "is not needed"),
        ("as: identity", "`audience` is missing"),
        (
            &format!("{app}: 2, repositories: [a/b, 'c/*'], permissions: {{a: read}}"),
            "one owner",
        ),
        (
            "as: aws, identity: true, role_arn: 'arn:aws-cn:iam::1:role/a'",
            "`region` is missing",
        ),
        ("as: gcp", "`secret` is missing"),
        ("as: postgres, user: app", "did you mean `username`"),
        ("as: postgres, internal: true", "belongs in the rule"),
        ("as: gcp, identity: true", "`workload_provider` is missing"),
        (
            "as: bearer, identity: true",
            "goes only with `as: oauth2` or",
        ),
        ("as: aws, identity: true", "`role_arn` is missing"),
        ("as: aws, identity: true, role_arn: agent", "arn:aws:iam::"),
        (
            "secret: s, as: aws, access_key_id: a, external_id: b",
            "only with `role_arn`",
        ),
        (
            "secret: s, as: postgres, username: app",
            "`database` is missing",
        ),
    ] {
        assert_mentions(
            &refusal(format!("credentials: {{k: {{{keys}}}}}")),
            &[expected],
        );
    }
    for rule in ["host: db.test", "host: 'db.test:5432', methods: [GET]"] {
        let text = format!("allow: [{{{rule}, credential: db}}]\n{DATABASE}");
        assert_mentions(&refusal(text), &["a host and a port"]);
    }
}

#[test]
fn the_github_provider_narrows_an_app_s_token_as_it_does_its_rules() {
    let app = "app_id: 1, installation_id: 2";
    for (parameters, expected) in [
        ("", "contents:read issues:read pull_requests:read"),
        (
            "push: 'agent/**'",
            "contents:write issues:write pull_requests:write",
        ),
        ("push: a, permissions: ['contents:write']", "contents:write"),
    ] {
        let rules = rules(&format!(
            "providers: {{github: {{{app}, repos: [acme/a, acme/b], {parameters}}}}}"
        ));
        for url in [
            "https://api.github.com/repos/acme/a",
            "POST https://github.com/acme/b.git/git-upload-pack",
        ] {
            let permit = decide(&rules, url).unwrap();
            let CredentialKind::GitHubApp(app) = &permit.credential().unwrap().kind else {
                panic!("{url} gets no app's token");
            };
            assert_eq!(app.repository_names().unwrap(), ["a", "b"]);
            let permissions = app
                .permissions
                .iter()
                .map(|(name, level)| format!("{name}:{level}"));
            assert_eq!(Vec::from_iter(permissions).join(" "), expected);
        }
    }
    for (parameters, lacking) in [
        (app, "`repos`"),
        ("app_id: 1, repos: a/b", "`installation_id`"),
        ("installation_id: 2, repos: a/b", "`installation_id`"),
    ] {
        assert_mentions(
            &refusal(format!("providers: {{github: {{{parameters}}}}}")),
            &[lacking],
        );
    }
}

#[test]
fn a_login_s_port_takes_nothing_else() {
    let text = format!(
        "allow: [db.test, {{host: 'db.test:5432', credential: db}}]\n{DATABASE}
tests: [{{allow: 'postgres://app@db.test/shop', credential: db}}]"
    );
    assert_verdicts(
        &rules(&text),
        &["https://db.test/"],
        &["https://db.test:5432/", "udp://db.test:5432"],
    );
    assert_eq!(policy(&text).warnings_at(now()), []);
    let report = run_tests(&rules(&text), now());
    assert_eq!((report.passed, report.failed), (1, 0), "{report}");
}
