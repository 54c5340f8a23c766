//! Short-lived credentials, between real clients and mocks that verify what they are shown.

use std::fs;

use postern_harness::{HOST_V4, World};
use serde_json::{Value, json};

use crate::clients::{FIXTURES, guarded};
use crate::secrets::assert_nowhere_saved;
use crate::support::{Gateway, Run, Site, Started, assert_contains, tool, wait_until};

const HOSTS: [&str; 13] = [
    "api.github.com",
    "github.com",
    "oauth2.googleapis.com",
    "sts.googleapis.com",
    "iamcredentials.googleapis.com",
    "storage.googleapis.com",
    "secretmanager.googleapis.com",
    "sts.eu-west-1.amazonaws.com",
    "s3.eu-west-1.amazonaws.com",
    "id.example.test",
    "crm.example.test",
    "api.example.test",
    "verify.example.test",
];
const ACCOUNT: &str = "agent@shop.iam.gserviceaccount.com";
const PROVIDER: &str = "projects/1/locations/global/workloadIdentityPools/agents/providers/postern";
const ROLE: &str = "as: aws, region: eu-west-1, role_arn: 'arn:aws:iam::111111111111:role/agent'";
const APP: &str = "secret: app, app_id: 7, installation_id: 9, repos: acme/app";
const IDENTITY: &str = "allow: [verify.example.test, {host: api.example.test, credential: me}]
credentials: {me: {as: identity, audience: 'https://api.example.test'}}";

struct Clouds(Started);

impl Clouds {
    /// They trust the issuer that [`start_gateway`] starts.
    fn start(world: &World) -> Clouds {
        for host in HOSTS {
            world.address_of(host).unwrap();
        }
        let leaf = world.ca().leaf(&HOSTS).unwrap();
        let mut python = world.internet().command(tool("clients/bin/python"));
        python.env_clear().env("PATH", "/usr/bin:/bin");
        python.arg(format!("{FIXTURES}/clouds.py"));
        python.args([&leaf.certificate_file, &leaf.key_file, world.dir()]);
        let mut server = python.arg(issuer()).start();
        wait_until("the mocks listen", || {
            assert!(server.is_running(), "{}", server.stderr_so_far());
            server.stderr_so_far().contains("listening")
        });
        Clouds(server)
    }

    fn granted(&self) -> Vec<String> {
        self.0.stdout_so_far().lines().map(Into::into).collect()
    }
}

fn issuer() -> String {
    format!("http://{HOST_V4}:7070")
}

fn start_gateway(world: &World) -> Gateway<'_> {
    Gateway::start_with(world, &["--listen", "0.0.0.0:7070", "--issuer", &issuer()])
}

fn set_from_file(gateway: &Gateway, name: &str, file: &str) {
    let content = fs::read(gateway.world().dir().join(file)).unwrap();
    let mut command = gateway.command(&["secret", "set", name, "--host"]);
    command.args(["github.com", "api.github.com", "*.googleapis.com"]);
    command.start_with(&content).finish().expect_code(0);
}

fn allow(gateway: &Gateway, hosts: &str, credential: &str) {
    let policy = format!(
        "allow: [{{host: '{hosts}', credential: it}}]\ncredentials: {{it: {{{credential}}}}}"
    );
    gateway.write("policy.yaml", &policy);
}

fn fetch(gateway: &Gateway, sandbox: &str, url: &str) -> Value {
    let said = gateway.shell(sandbox, &format!("curl -s {url}")).succeed();
    serde_json::from_str(&said).expect(&said)
}

#[test]
#[ignore = "slow: make test-full"]
fn gh_and_git_act_as_an_app_within_its_repositories_and_permissions() {
    let world = World::start().unwrap();
    let (clouds, gateway) = (Clouds::start(&world), start_gateway(&world));
    gateway.write(
        "policy.yaml",
        &format!("providers: {{github: {{{APP}, push: 'agent/**'}}}}"),
    );
    set_from_file(&gateway, "app", "app.pem");
    let work = "export GH_NO_UPDATE_NOTIFIER=1 GH_TELEMETRY=false; cd /tmp \
        && git clone -q https://github.com/acme/app.git 2>/dev/null && cd app \
        && git -c user.name=t -c user.email=t commit -q --allow-empty -m next \
        && git push -q origin HEAD:refs/heads/agent/fix && git ls-remote origin | cut -f2 \
        && gh api repos/acme/app --jq .description";
    let said = guarded(&gateway, work).succeed();
    assert_eq!(
        said,
        format!("refs/heads/agent/fix\nBearer {}", "*".repeat(39))
    );
    let narrowed = r#"{"permissions":{"contents":"write","issues":"write","pull_requests":"write"},"repositories":["app"]}"#;
    assert_eq!(clouds.granted(), [format!("github {narrowed}")]);

    // Where the rules allow everything, the token still does not.
    let app = "secret: app, as: github-app, installation_id: 9, repositories: [app]";
    let open = |rest: &str| {
        let rules = "[{host: github.com, credential: it}, {host: api.github.com, credential: it}]";
        gateway.write(
            "policy.yaml",
            &format!("allow: {rules}\ncredentials: {{it: {{{app}, {rest}}}}}"),
        );
    };
    open("app_id: 7, permissions: {contents: read}");
    assert_contains(
        &guarded(&gateway, work).finish().expect_code(128).stderr,
        "403",
    );
    let other = || guarded(&gateway, "curl -s https://api.github.com/repos/acme/other").succeed();
    assert_contains(&other(), "Not Found");
    assert_eq!(clouds.granted().len(), 2);

    open("app_id: 8, permissions: {contents: read}");
    assert_contains(&other(), "401 Unauthorized; check `app_id`");
    open("app_id: 7, permissions: {administration: write}");
    assert_contains(&other(), "the installation lacks one of");
    gateway.set_secret("app", "api.github.com", "made-up-token");
    assert_contains(&other(), "not an RSA key in PEM form");
}

#[test]
#[ignore = "slow: make test-full"]
fn googles_sdks_work_with_a_key_or_with_no_secret_at_all() {
    let world = World::start().unwrap();
    let (clouds, gateway) = (Clouds::start(&world), start_gateway(&world));
    let program = "python -c 'from google.cloud import storage, secretmanager
[bucket] = storage.Client().list_buckets()
secrets = secretmanager.SecretManagerServiceClient(transport=\"rest\")
print(bucket.name, bucket.labels[\"echo\"], secrets.get_secret(name=\"projects/shop/secrets/a\").name)'";
    let who = |keys: &str| {
        allow(
            &gateway,
            "*.googleapis.com",
            &format!("as: gcp, project: shop, {keys}"),
        );
        if keys.starts_with("secret") {
            set_from_file(&gateway, "google", "account.json");
        }
        let said = guarded(&gateway, program).succeed();
        let start = format!("shop Bearer {} ", "*".repeat(39));
        said.strip_prefix(&start).expect(&said).to_owned()
    };
    let scope = "https://www.googleapis.com/auth/devstorage.read_only";
    let as_account = format!("google {}", json!({"scope": scope, "who": ACCOUNT}));
    assert_eq!(
        who(&format!("secret: google, scopes: ['{scope}']")),
        ACCOUNT
    );
    assert_eq!(clouds.granted(), [&*as_account]);

    gateway.run("secret rm google");
    let federated = format!("identity: true, workload_provider: {PROVIDER}");
    let sandbox = who(&federated);
    assert_eq!(gateway.log("").last().unwrap()["sandbox"], sandbox);
    assert_eq!(
        who(&format!(
            "{federated}, service_account: {ACCOUNT}, scopes: ['{scope}']"
        )),
        ACCOUNT
    );
    assert_eq!(clouds.granted().last(), Some(&as_account));

    let before = clouds.granted();
    let url = format!(
        "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/{ACCOUNT}:generateAccessToken"
    );
    let said = guarded(&gateway, &format!("curl -s -d '{{\"scope\": []}}' {url}")).succeed();
    assert_contains(&said, "answers with a key");
    assert_eq!(clouds.granted(), before);
}

#[test]
#[ignore = "slow: make test-full"]
fn boto3_acts_in_a_session_that_is_named_after_its_sandbox() {
    let world = World::start().unwrap();
    let (clouds, gateway) = (Clouds::start(&world), start_gateway(&world));
    gateway.set_secret("aws", "*.amazonaws.com", "made-up-aws-key");
    let program = "python -c 'import boto3, botocore.config
print(boto3.client(\"sts\").get_caller_identity()[\"Arn\"])
s3 = boto3.client(\"s3\", config=botocore.config.Config(s3={\"addressing_style\": \"path\"}))
print(s3.get_object(Bucket=\"shop\", Key=\"a b\")[\"Body\"].read().decode())'";
    let with_key = format!("{ROLE}, secret: aws, access_key_id: EXAMPLEID");
    let proofs = [
        format!("{with_key}, external_id: shop"),
        format!("{ROLE}, identity: true"),
    ];
    for (round, proof) in [&proofs[0], &proofs[0], &proofs[1]].into_iter().enumerate() {
        allow(&gateway, "*.amazonaws.com", proof);
        let said = guarded(&gateway, program).succeed();
        let log = gateway.log("");
        let id = log.last().unwrap()["sandbox"].as_str().unwrap();
        let arn = format!("arn:aws:sts::111111111111:assumed-role/agent/{id}");
        assert_eq!(said, format!("{arn}\n{arn} {}", "*".repeat(39)));
        assert_eq!(clouds.granted().len(), round + 1);
    }
    assert_contains(
        &clouds.granted()[2],
        &format!("spiffe://{HOST_V4}/owner/default/sandbox/"),
    );

    allow(&gateway, "*.amazonaws.com", &with_key);
    let said = guarded(&gateway, "curl -s https://s3.eu-west-1.amazonaws.com/").succeed();
    assert_contains(
        &said,
        "gave no token for it: it answered 403 Forbidden, AccessDenied",
    );
}

#[test]
#[ignore = "slow: make test-full"]
fn an_oauth_server_takes_an_identity_in_each_of_three_ways() {
    let world = World::start().unwrap();
    let (_clouds, gateway) = (Clouds::start(&world), start_gateway(&world));
    for (keys, grant) in [
        ("client_id: agent", "client_credentials"),
        ("grant: token_exchange", "token-exchange"),
        ("grant: jwt_bearer", "jwt-bearer"),
    ] {
        let oauth = "as: oauth2, identity: true, token_url: 'https://id.example.test/token'";
        allow(&gateway, "crm.example.test", &format!("{oauth}, {keys}"));
        let said = guarded(&gateway, "curl -s https://crm.example.test/").succeed();
        let said: Value = serde_json::from_str(&said).expect(&said);
        assert_eq!(said["by"], grant);
        assert_eq!(said["who"], gateway.log("").last().unwrap()["sandbox"]);
    }
}

#[test]
#[ignore = "slow: make test-full"]
fn an_identity_token_names_its_sandbox_and_verifies_across_a_rotation() {
    let world = World::start().unwrap();
    let (_clouds, mut gateway) = (Clouds::start(&world), start_gateway(&world));
    gateway.write("policy.yaml", IDENTITY);
    gateway.run("policy set agents policy.yaml");
    let id = gateway.run("create --name first --policy agents");
    let claims = fetch(&gateway, "first", "https://api.example.test/");
    let subject = format!("spiffe://{HOST_V4}/owner/default/policy/default/agents/sandbox/{id}");
    assert_eq!([&claims["sub"], &claims["sandbox_id"]], [&*subject, &*id]);
    assert_eq!(
        [&claims["owner"], &claims["policy"]],
        ["default", "default/agents"]
    );
    assert_eq!(
        claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap(),
        330
    );
    assert!(
        claims["echo"]
            .as_str()
            .unwrap()
            .bytes()
            .all(|it| it == b'*')
    );
    let [last, early] = ["last.jwt", "early.jwt"].map(|name| world.dir().join(name));
    fs::copy(last, &early).unwrap();

    let fork = gateway.run("fork first");
    assert_eq!(
        fetch(&gateway, &fork, "https://api.example.test/")["sandbox_id"],
        fork
    );
    gateway.run("freeze first");
    let signature = fs::read_to_string(early).unwrap();
    assert_nowhere_saved(&gateway, signature.rsplit('.').next().unwrap());

    let before: Value = serde_json::from_str(&gateway.run("identity --json")).unwrap();
    assert_eq!(claims["kid"], before["keys"][0]);
    gateway.run("identity rotate");
    assert_eq!(
        fetch(&gateway, &fork, "https://api.example.test/")["kid"],
        before["keys"][1]
    );
    gateway.stop();
    gateway.up();
    let verify_early = || fetch(&gateway, &fork, "https://verify.example.test/early.jwt");
    assert_eq!(verify_early()["sandbox_id"], id);
    gateway.run("identity rotate --revoke");
    assert_eq!(verify_early()["error"], "invalid_grant");
    assert_eq!(
        fetch(&gateway, &fork, "https://api.example.test/")["sandbox_id"],
        fork
    );
}

#[test]
#[ignore = "slow: make test-full"]
fn the_nodes_of_a_cluster_share_tokens_and_keys() {
    let world = World::start().unwrap();
    let clouds = Clouds::start(&world);
    let site = Site::with_folder(&world, "10s");
    let nodes: [Gateway; 2] = site.nodes();
    for node in &nodes {
        node.write("policy.yaml", &format!("providers: {{github: {{{APP}}}}}"));
    }
    set_from_file(&nodes[0], "app", "app.pem");
    for node in &nodes {
        wait_until("it has the secret", || {
            node.run("secret ls").contains("app")
        });
        let said = guarded(node, "curl -s https://api.github.com/repos/acme/app").succeed();
        assert_contains(&said, "Bearer ***");
    }
    assert_eq!(clouds.granted().len(), 1);

    let keys = |node: &Gateway| node.get("localhost", "/.well-known/jwks.json", &[]).json();
    let [first, second] = std::thread::scope(|scope| {
        nodes
            .each_ref()
            .map(|node| scope.spawn(|| keys(node)))
            .map(|it| it.join().unwrap())
    });
    assert_eq!(first, second);
    nodes[0].run("identity rotate");
    wait_until("the other node follows", || {
        keys(&nodes[1])["keys"][0] == first["keys"][1]
    });
}
