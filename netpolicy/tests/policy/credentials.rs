//! Every kind of credential, as files state it.

use postern_netpolicy::{CredentialKind, PLACEHOLDER, Rules};

use crate::{assert_mentions, now, policy, refusal, rules, under_ceiling};

const ALL_KINDS: &str = r#"
credentials:
  github: {secret: github-token, as: bearer, env: GH_TOKEN}
  git: {secret: github-token, as: basic, username: x-access-token}
  claude: {secret: anthropic, as: header, header: X-Api-Key, value: "{secret}"}
  maps: {secret: maps, as: query, parameter: key}
  crm: {secret: crm, as: oauth2, token_url: "https://id.example.com/token", client_id: agent, scopes: [read]}
  mail:
    secret: refresh
    as: oauth2
    grant: refresh_token
    token_url: https://id.example.com:8443/token?tenant=1
    client_id: agent
    client_secret: client
    client_auth: body
    audience: mail
    internal: true
  s3: {secret: aws, as: aws, access_key_id: EXAMPLEID, region: eu-west-1, service: s3}
"#;

#[test]
fn every_kind_survives_being_stored() {
    let written = policy(ALL_KINDS);
    let stored = policy(&written.document().to_string());
    assert_eq!(written.credentials().count(), 7);
    assert!(written.credentials().eq(stored.credentials()));
    assert!(stored.has_internal_rules());
    let variables: Vec<_> = stored
        .credentials()
        .flat_map(|c| c.guest_variables())
        .collect();
    for expected in [
        ("GH_TOKEN", PLACEHOLDER),
        ("AWS_SECRET_ACCESS_KEY", PLACEHOLDER),
        ("AWS_REGION", "eu-west-1"),
    ] {
        assert!(variables.contains(&expected), "{variables:?}");
    }
}

#[test]
fn a_slip_gets_its_fix() {
    for (keys, expected) in [
        ("as: basic", "`username` is missing"),
        ("as: basic, username: 'a:b'", "colon"),
        ("as: bearer, header: x-key", "only with `as: header`"),
        ("as: header, header: x-key, value: {secret}", "in quotes"),
        (
            "as: header, header: x-key, value: sk-real",
            "postern secret set",
        ),
        ("as: header, header: Host", "cannot carry"),
        ("as: header, header: 'x: y'", "name alone"),
        ("as: query, paramter: key", "did you mean `parameter`"),
        (
            "as: oauth2, client_id: a, token_url: 'http://id.test/t'",
            "https://",
        ),
        (
            "as: oauth2, client_id: a, token_url: 'https://192.0.2.1/t'",
            "host name",
        ),
        (
            "as: oauth2, client_id: a, token_url: 'https://a.test', client_secret: b",
            "refresh_token",
        ),
        ("as: aws, access_key_id: 'a/b'", "letters"),
    ] {
        let message = refusal(format!("credentials: {{k: {{secret: s, {keys}}}}}"));
        assert_mentions(&message, &[expected]);
    }
}

#[test]
fn a_token_url_is_closed_at_internal_addresses_like_any_host() {
    let text = |extra: &str| {
        let keys = "secret: s, as: oauth2, client_id: a, token_url: 'https://id.test/t'";
        format!("credentials: {{k: {{{keys}, {extra}}}}}\n")
    };
    let opens = |rules: Rules, address: &str| {
        let CredentialKind::OAuth2(oauth) = &rules.policy().credentials().next().unwrap().kind
        else {
            panic!("not OAuth 2");
        };
        rules.opens_token_url(
            &oauth.token_url,
            address.parse::<std::net::IpAddr>().unwrap().into(),
            now(),
        )
    };
    let (plain, internal) = (text("env: K"), text("internal: true"));
    assert!(opens(rules(&plain), "192.0.2.1"));
    assert!(!opens(
        rules(&(plain.clone() + "default: allow")),
        "10.0.0.1"
    ));
    assert!(opens(rules(&(plain + "allow: [10.0.0.0/8]")), "10.0.0.1"));
    assert!(opens(rules(&internal), "10.0.0.1"));
    assert!(!opens(rules(&internal), "169.254.169.254"));
    assert!(!opens(
        under_ceiling(&internal, "default: allow"),
        "10.0.0.1"
    ));
}
