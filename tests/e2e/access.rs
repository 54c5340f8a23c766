//! Keys that expire, are limited to sandboxes or are bound to a policy, and the audit.

use postern_harness::World;
use serde_json::{Value, json};

use crate::support::{Gateway, Run, assert_contains, wait_until};

const WITH_CREDENTIAL: &str =
    "allow: [{host: api.example.test, credential: api}, docs.example.test]
credentials: {api: {secret: token, as: bearer}}";

fn key_id(gateway: &Gateway, key: &str) -> String {
    gateway.api_as(key, "GET", "/key", "").json()["id"]
        .as_str()
        .unwrap()
        .into()
}

fn reaches(gateway: &Gateway, key: &str, sandbox: &str, host: &str) -> bool {
    gateway
        .attempt_as(
            key,
            &format!("exec {sandbox} -- curl -fsS https://{host}.example.test/"),
        )
        .code
        == Some(0)
}

#[test]
fn a_key_ends_when_it_expires_or_is_deleted_and_what_keys_did_is_recorded() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let brief = gateway.run("key create --scope read --ttl 2s");
    let ci = gateway.run("key create --scope read secrets policy --owner team --name ci");
    let id = key_id(&gateway, &ci);
    wait_until("the key expires", || {
        gateway.attempt_as(&brief, "ls").stderr.contains("expired")
    });
    gateway.refuses("key create --scope admin --policy none", "admin key");
    gateway.refuses("key create --scope read --policy nope", "nope");
    gateway.refuses_as(&ci, "key create --scope admin", "scope admin");
    gateway.refuses_as(
        &ci,
        "secret set shadow --host a.example.test --file /nonexistent",
        "scope admin",
    );
    gateway.write(
        "inside.yaml",
        "allow: [{host: db.example.test, internal: true}]",
    );
    gateway.refuses_as(&ci, "policy set inside inside.yaml", "scope admin");
    let set = gateway.api_as(
        &ci,
        "PUT",
        "/secrets/token",
        r#"{"value": "made-up", "hosts": ["a.example.test"]}"#,
    );
    assert_eq!(set.status, 204);

    gateway.stop();
    gateway.up();
    let listed = gateway.run("key ls");
    assert!(
        listed.contains(&id) && listed.contains("read,policy,secrets") && !listed.contains(&ci)
    );
    let mut following = gateway
        .command(&["log", "--follow"])
        .env("POSTERN_API_KEY", &ci)
        .start();
    assert_contains(&gateway.run_as(&ci, "secret ls"), "token");
    gateway.run(&format!("key rm {id}"));
    gateway.refuses_as(&ci, "secret ls", "not valid");
    wait_until("its stream ends", || !following.is_running());

    let audit = gateway.run("audit --json");
    assert!(!audit.contains("made-up") && !audit.contains(&ci));
    let audit: Vec<Value> = serde_json::from_str(&audit).unwrap();
    let by_ci = audit
        .iter()
        .filter(|entry| entry["key"] == id)
        .map(|entry| json!([entry["action"], entry["status"]]));
    let expected = json!([
        ["POST /keys", 403],
        ["PUT /secrets/shadow", 403],
        ["PUT /policies/inside", 403],
        ["PUT /secrets/token", 204]
    ]);
    assert_eq!(Value::from_iter(by_ci), expected);
    assert_eq!(audit[1]["detail"]["name"], "ci");
    assert_eq!(
        audit.last().unwrap()["action"],
        format!("DELETE /keys/{id}")
    );
}

#[test]
fn a_bound_key_gets_the_teams_credential_and_can_only_narrow() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let [api, _docs, _other] = ["api", "docs", "other"].map(|name| {
        world
            .https(&format!("{name}.example.test"))
            .start()
            .unwrap()
    });
    let sent = || {
        api.requests()
            .pop()
            .unwrap()
            .header("authorization")
            .unwrap()
            .to_owned()
    };
    gateway.set_secret("token", "api.example.test", "the-teams");
    gateway.write("team.yaml", WITH_CREDENTIAL);
    gateway.run("policy set team team.yaml");
    let bound = gateway.run("key create --owner dev --scope read,create,exec,policy --policy team");
    gateway.run_as(&bound, "create --name task");
    assert!(
        reaches(&gateway, &bound, "task", "api") && !reaches(&gateway, &bound, "task", "other")
    );
    assert_eq!(sent(), "Bearer the-teams");

    gateway.write(
        "mine.yaml",
        "allow: [docs.example.test, other.example.test]",
    );
    gateway.run_as(&bound, "policy apply task mine.yaml");
    assert_eq!(
        ["api", "docs", "other"].map(|host| reaches(&gateway, &bound, "task", host)),
        [false, true, false]
    );
    assert_contains(
        &gateway.run_as(&bound, "log --denied"),
        "narrowing: default",
    );
    gateway.run_as(&bound, "policy apply task open");
    assert!(!reaches(&gateway, &bound, "task", "other"));
    gateway.refuses_as(&bound, "policy apply task team.yaml", "only narrow");
    gateway.refuses_as(&bound, "policy set team mine.yaml", "bound");
    gateway.refuses("policy rm team", "bound");
    let operator = gateway.run("key create --scope policy");
    gateway.refuses_as(&operator, "policy set team mine.yaml", "scope admin");

    let bound_keys = gateway.api_as(&bound, "GET", "/sandboxes/task", "").json();

    // The same owner's unbound key has no claim on the team's policy or secret.
    let free = gateway.run("key create --owner dev --scope read,create,exec,policy,secrets");
    gateway.refuses_as(
        &free,
        "policy apply task team",
        "not a file, a stored policy",
    );
    gateway.run_as(&free, "policy apply task team.yaml");
    gateway.refuses_as(&bound, "inspect task", "not found");
    assert!(!reaches(&gateway, &free, "task", "api"));
    let own = r#"{"value": "the-devs", "hosts": ["api.example.test"]}"#;
    assert_eq!(
        gateway.api_as(&free, "PUT", "/secrets/token", own).status,
        204
    );
    assert!(reaches(&gateway, &free, "task", "api"));
    assert_eq!(sent(), "Bearer the-devs");

    gateway.run_as(&free, "snapshot task --name prod");
    gateway.refuses_as(&bound, "create --template prod", "not found");
    gateway.refuses_as(&bound, "template rm prod", "bound");

    let plain = gateway.run("key create --owner dev --scope read,create");
    gateway.refuses_as(&plain, "create --policy open", "scope policy");
    gateway.refuses_as(&plain, "exec task -- true", "exec");
    let naming = r#"{"network": {"rules": {"api.example.test": [{"transform": {"headers": {"k": "${e2b.secrets.token}"}}}]}}}"#;
    assert_contains(
        &gateway.api_as(&plain, "POST", "/v2/sandboxes", naming).body,
        "scope secrets",
    );

    let grant =
        gateway.run("key create --owner reviewer --scope read,exec --sandbox dev/task --ttl 10m");
    assert_eq!(gateway.run_as(&grant, "exec task -- echo hello"), "hello");
    gateway.refuses_as(&grant, "kill task", "scope create");
    let link = gateway
        .api_as(
            &grant,
            "POST",
            "/sandboxes/task/links",
            r#"{"port": 80, "ttl": 86400}"#,
        )
        .json();
    let ends: chrono::DateTime<chrono::Utc> =
        serde_json::from_value(link["expiresAt"].clone()).unwrap();
    assert!(ends < chrono::Utc::now() + chrono::TimeDelta::minutes(11));

    let id = gateway.inspect("dev/task")["id"]
        .as_str()
        .unwrap()
        .to_owned();
    let tokens_of = |key: &str| {
        gateway
            .api_as(key, "GET", &format!("/sandboxes/{id}"), "")
            .json()
    };
    let opens = |seen: &Value| {
        let status = |port, header, field: &str| {
            gateway
                .get(
                    &format!("{port}-{id}.localhost"),
                    "/envs",
                    &[(header, seen[field].as_str().unwrap())],
                )
                .status
        };
        // Nothing listens on port 80, which only a request with the token learns.
        match (
            status(49983, "x-access-token", "envdAccessToken"),
            status(80, "postern-traffic-token", "trafficAccessToken"),
        ) {
            (200, 502) => true,
            (401, 403) => false,
            mixed => panic!("{mixed:?}"),
        }
    };
    let link_status = || {
        let (host, path) = link["url"].as_str().unwrap()["http://".len()..]
            .split_once('/')
            .unwrap();
        gateway.get(host, &format!("/{path}"), &[]).status
    };
    let (granted, owners) = (tokens_of(&grant), tokens_of(&free));
    assert!(opens(&granted) && opens(&owners) && link_status() < 400);
    gateway.run(&format!("key rm {}", key_id(&gateway, &grant)));
    assert!(!opens(&granted) && opens(&owners) && link_status() == 403);

    let brief = tokens_of(&gateway.run("key create --scope read,exec --sandbox dev/task --ttl 5s"));
    wait_until("its tokens expire with it", || {
        gateway
            .get(
                &format!("80-{id}.localhost"),
                "/",
                &[(
                    "postern-traffic-token",
                    brief["trafficAccessToken"].as_str().unwrap(),
                )],
            )
            .status
            == 403
    });
    assert!(!opens(&brief) && !opens(&bound_keys));
    gateway.run("token dev/task --rotate --access");
    assert!(!opens(&owners) && opens(&tokens_of(&free)));
}
