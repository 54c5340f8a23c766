//! OAuth 2 tokens, minted by the gateway at a server that a sandbox cannot reach.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::Response;
use http_body_util::BodyExt;
use postern_harness::{Origin, World, body};
use serde_json::json;

use crate::support::{Gateway, Run, Site, Started, assert_contains, wait_until};

const BOTH_HOSTS: &str = "api.example.test id.example.test";
const CALL: &str = "curl -s https://api.example.test/";

/// Only the newest access token and refresh token are valid.
#[derive(Default)]
struct Ledger {
    issued: u32,
    is_revoked: bool,
    lifetime: u32,
}

fn servers(world: &World, lifetime: u32) -> (Arc<Mutex<Ledger>>, Origin, Origin) {
    let ledger = Arc::new(Mutex::new(Ledger {
        lifetime,
        ..Ledger::default()
    }));
    let (for_issuer, for_api) = (ledger.clone(), ledger.clone());
    let issuer = world.https("id.example.test").serve(move |request| {
        let ledger = for_issuer.clone();
        async move {
            // `agent:client%2Fsecret`
            let is_client = request
                .headers()
                .get("authorization")
                .is_some_and(|value| value == "Basic YWdlbnQ6Y2xpZW50JTJGc2VjcmV0");
            let form = request.into_body().collect().await.unwrap().to_bytes();
            let form = String::from_utf8_lossy(&form);
            // Long enough for concurrent callers to pile up.
            tokio::time::sleep(Duration::from_millis(200)).await;
            let mut ledger = ledger.lock().unwrap();
            let refresh = format!(
                "grant_type=refresh_token&refresh_token=refresh-{}&client_id=agent",
                ledger.issued
            );
            if form != refresh
                && !(is_client && form == "grant_type=client_credentials&scope=read+write")
            {
                let refusal =
                    json!({"error": "invalid_grant", "error_description": form}).to_string();
                return Response::builder()
                    .status(400)
                    .body(body::full(refusal))
                    .unwrap();
            }
            (ledger.issued, ledger.is_revoked) = (ledger.issued + 1, false);
            Response::new(body::full(
                json!({
                    "access_token": format!("access-{}", ledger.issued),
                    "refresh_token": format!("refresh-{}", ledger.issued),
                    "expires_in": ledger.lifetime,
                })
                .to_string(),
            ))
        }
    });
    let api = world.https("api.example.test").serve(move |request| {
        let ledger = for_api.lock().unwrap();
        let token = format!("access-{}", ledger.issued);
        let is_valid =
            !ledger.is_revoked && request.headers()["authorization"] == format!("Bearer {token}");
        let (status, text) = if is_valid {
            (200, format!("ok {token}\n"))
        } else {
            (401, "no\n".into())
        };
        async move {
            Response::builder()
                .status(status)
                .body(body::full(text))
                .unwrap()
        }
    });
    (ledger, issuer.unwrap(), api.unwrap())
}

fn write_policy(gateway: &Gateway, keys: &str) {
    let policy = format!(
        "allow: [{{host: api.example.test, credential: crm}}]\n\
         credentials: {{crm: {{secret: crm, as: oauth2, client_id: agent, {keys}}}}}"
    );
    gateway.write("policy.yaml", &policy);
}

fn call(gateway: &Gateway) -> String {
    gateway.guard("--policy policy.yaml", CALL).succeed()
}

const REFRESH: &str = "token_url: 'https://id.example.test/token', grant: refresh_token";
const CLIENT: &str = "token_url: 'https://id.example.test/token', scopes: [read, write]";

#[test]
fn one_token_serves_all_callers_until_it_is_rejected() {
    let world = World::start().unwrap();
    let (ledger, issuer, _api) = servers(&world, 3600);
    let gateway = Gateway::start(&world);
    gateway.set_secret("crm", BOTH_HOSTS, "client/secret");
    write_policy(&gateway, CLIENT);

    let crowd = format!("for i in $(seq 20); do {CALL} & done; wait");
    let replies = gateway.guard("--policy policy.yaml", &crowd).succeed();
    assert_eq!(replies, ["ok ********"; 20].join("\n"));
    assert_eq!(call(&gateway), "ok ********");
    assert_eq!(issuer.requests().len(), 1);

    ledger.lock().unwrap().is_revoked = true;
    assert_eq!([call(&gateway), call(&gateway)], ["no", "ok ********"]);
    assert_eq!(issuer.requests().len(), 2);

    gateway.set_secret("crm", BOTH_HOSTS, "wrong-secret");
    let failure = call(&gateway);
    assert_contains(
        &failure,
        "id.example.test gave no token for crm: it answered 400 Bad Request, invalid_grant",
    );
    gateway.run("secret rm crm");
    assert_contains(&call(&gateway), "secret crm is not set");
}

#[test]
fn a_refresh_token_that_rotates_is_kept_across_a_restart() {
    let world = World::start().unwrap();
    let (ledger, _issuer, _api) = servers(&world, 1);
    let mut gateway = Gateway::start(&world);
    gateway.set_secret("crm", BOTH_HOSTS, "refresh-0");
    write_policy(&gateway, REFRESH);
    wait_until("the token expires and is renewed", || {
        assert_eq!(call(&gateway), "ok ********");
        ledger.lock().unwrap().issued >= 2
    });
    gateway.crash();
    gateway.up();
    assert_eq!(call(&gateway), "ok ********");

    gateway.set_secret("crm", BOTH_HOSTS, "refresh-stale");
    let failure = call(&gateway);
    assert!(
        failure.contains("invalid_grant") && !failure.contains("stale"),
        "{failure}"
    );
}

#[test]
fn a_policy_cannot_send_the_secret_or_its_token_elsewhere() {
    let world = World::start().unwrap();
    let (_ledger, issuer, api) = servers(&world, 3600);
    let gateway = Gateway::start(&world);
    write_policy(&gateway, CLIENT);
    for (bound_to, missing) in [("api", "id"), ("id", "api")] {
        gateway.set_secret("crm", &format!("{bound_to}.example.test"), "client/secret");
        assert_contains(
            &call(&gateway),
            &format!("not set for {missing}.example.test"),
        );
    }
    assert_eq!((issuer.connections(), api.connections()), (0, 0));

    let private = [10, 1, 2, 3].into();
    world.add_private_address(private).unwrap();
    let inside = world
        .https("inside.example.test")
        .address(private)
        .start()
        .unwrap();
    gateway.set_secret("crm", "*.example.test", "client/secret");
    write_policy(&gateway, "token_url: 'https://inside.example.test/'");
    assert_contains(&call(&gateway), "internal address");
    assert_eq!(inside.connections(), 0);
    write_policy(
        &gateway,
        "token_url: 'https://inside.example.test/', internal: true",
    );
    assert_contains(&call(&gateway), "no usable access_token");
}

/// A refresh token from a file has its successor kept, for as long as the file stays the same.
#[test]
fn the_successor_of_a_file_s_refresh_token_outlasts_a_restart() {
    let world = World::start().unwrap();
    let (ledger, issuer, _api) = servers(&world, 3600);
    let mut gateway = Gateway::start(&world);
    gateway.write("token", "refresh-0");
    let file = gateway.path("token");
    gateway.run(&format!(
        "secret set crm --file {} --host {BOTH_HOSTS}",
        file.display()
    ));
    write_policy(&gateway, REFRESH);
    assert_eq!(call(&gateway), "ok ********");
    gateway.crash();
    gateway.up();
    assert_eq!(call(&gateway), "ok ********");
    ledger.lock().unwrap().is_revoked = true;
    assert_eq!([call(&gateway), call(&gateway)], ["no", "ok ********"]);
    assert_eq!(issuer.requests().len(), 2);

    // The user signs in anew.
    ledger.lock().unwrap().issued = 5;
    gateway.write("token", "refresh-5");
    assert_eq!(call(&gateway), "ok ********");
}

/// Nodes share one renewal and its access token, which none uses before the successor is stored.
#[test]
fn a_cluster_renews_a_token_once() {
    let world = World::start().unwrap();
    let (ledger, issuer, api) = servers(&world, 3600);
    let site = Site::with_folder(&world, "30s");
    let nodes: [Gateway; 2] = site.nodes();
    nodes[0].set_secret("crm", BOTH_HOSTS, "refresh-0");
    nodes.iter().for_each(|node| write_policy(node, REFRESH));
    let start_both = || (nodes.each_ref()).map(|it| it.guard("--policy policy.yaml", CALL).start());
    let replies = |calls: [Started; 2]| calls.map(|it| it.finish().stdout.trim().to_owned());

    assert_eq!(replies(start_both()), ["ok ********"; 2]);
    assert_eq!(issuer.requests().len(), 1);
    ledger.lock().unwrap().is_revoked = true;
    assert_eq!(replies(start_both()), ["no"; 2]);

    let sql = |statement: &str| site.postgres.sql(statement).unwrap();
    // The padded record that is written before a renewal passes; the successor does not.
    sql("ALTER TABLE settings ADD CONSTRAINT away
         CHECK (name NOT LIKE 'tokens %' OR length(value) > 16384) NOT VALID");
    let (used, waiting) = (api.requests().len(), start_both());
    wait_until("storing the successor has failed twice", || {
        let output = nodes.each_ref().map(Gateway::output).concat();
        output.matches("cannot keep the OAuth tokens").count() >= 2
    });
    assert_eq!(api.requests().len(), used);
    sql("ALTER TABLE settings DROP CONSTRAINT away");
    assert_eq!(replies(waiting), ["ok ********"; 2]);
    assert_eq!(issuer.requests().len(), 2);
}
