//! Every route against every scope, and against another owner's key.

use std::collections::BTreeSet;

use postern_harness::World;
use serde_json::json;

use crate::support::{Gateway, Run, wait_until};

const SCOPES: [&str; 6] = ["read", "create", "exec", "policy", "secrets", "approve"];
const OPEN: &str = "open";
const ANY_KEY: &str = "any";

/// Each route, what it needs, and a body that it accepts. `+grant`: a key that is limited to
/// sandboxes may use it. `a|b`: either scope.
const ROUTES: &str = r#"
GET    /                                            open
GET    /console                                     open
GET    /console/                                    open
GET    /console/{file}                              open
GET    /health                                      open
GET    /openapi.json                                open
GET    /.well-known/openid-configuration            open
GET    /.well-known/jwks.json                       open
GET    /identity                                    read
POST   /identity/rotate                             admin
PUT    /uploads/{token}                             open
GET    /gateway                                     any+grant
GET    /key                                         any+grant
GET    /metrics                                     read
GET    /limits                                      read
GET    /log                                         read+grant
GET    /log/targets                                 read+grant
GET    /log/hosts                                   read+grant
GET    /sandbox-overview                            read+grant
POST   /policy-reviews                              read+grant     {}
GET    /sandboxes                                   read+grant
GET    /v2/sandboxes                                read+grant
POST   /sandboxes                                   create         {"templateID":"alice/kept"}
POST   /v2/sandboxes                                create         {"templateID":"kept"}
GET    /sandboxes/{id}                              read+grant
GET    /sandboxes/{id}/metrics                      read+grant
GET    /sandboxes/{id}/policy                       read+grant
GET    /sandboxes/{id}/ports                        read+grant
GET    /sandboxes/{id}/versions                     read+grant
DELETE /sandboxes/{id}                              create+grant
POST   /sandboxes/{id}/freeze                       create+grant
POST   /sandboxes/{id}/wake                         create+grant
POST   /sandboxes/{id}/pause                        create+grant
POST   /sandboxes/{id}/reset                        create+grant
POST   /sandboxes/{id}/timeout                      create+grant   {"timeout":0}
PUT    /sandboxes/{id}/paused-retention             create+grant   {"pausedRetentionSeconds":1}
POST   /sandboxes/{id}/versions                     create+grant
DELETE /sandboxes/{id}/versions/{version}           create+grant
POST   /sandboxes/{id}/versions/{version}/rollback  create+grant
POST   /sandboxes/{id}/fork                         create
POST   /sandboxes/{id}/forks                        create
POST   /sandboxes/{id}/snapshots                    create
POST   /sandboxes/{id}/connect                      exec+grant
POST   /v2/sandboxes/{id}/connect                   exec+grant
POST   /sandboxes/{id}/links                        exec+grant     {"port":80}
POST   /sandboxes/{id}/token                        exec+grant
GET    /sandboxes/{id}/jobs                         exec+grant
POST   /sandboxes/{id}/jobs                         exec+grant     {"command":["true"]}
GET    /sandboxes/{id}/jobs/{job}                   exec+grant
GET    /sandboxes/{id}/jobs/{job}/output            exec+grant
POST   /sandboxes/{id}/jobs/{job}/stop              exec+grant
GET    /sandboxes/{id}/terminal                     exec+grant
GET    /sandboxes/{id}/ports/{port}/tunnel          exec+grant
GET    /sandboxes/{id}/ssh                          exec+grant
PUT    /sandboxes/{id}/policy                       policy+grant   "none"
PUT    /sandboxes/{id}/network                      policy+grant
GET    /sandboxes/{id}/grants                       read|approve+grant
POST   /sandboxes/{id}/grants                       policy+grant   {"entry":"a.test"}
DELETE /sandboxes/{id}/grants/{grant}               policy|approve+grant
GET    /requests                                    read|approve+grant
POST   /requests/{request}/approve                  approve+grant
POST   /requests/{request}/reject                   approve+grant
POST   /sandboxes/{id}/backups                      admin
GET    /backups                                     admin
POST   /backups/{id}/restore                        admin
DELETE /backups/{id}                                admin
POST   /backups/prune                               admin
GET    /ceiling                                     read
GET    /policies                                    read
GET    /policies/{name}                             read
PUT    /policies/{name}                             policy         {}
DELETE /policies/{name}                             policy
GET    /policies/{name}/revisions                   read
GET    /policies/{name}/revisions/{revision}        read
POST   /policies/{name}/revisions/{revision}/revert policy
GET    /who-can                                     read
GET    /secrets                                     secrets
POST   /secrets                                     secrets        {"name":"alice/kept","value":"x"}
GET    /secrets/{name}                              secrets
PUT    /secrets/{name}                              secrets        {"value":"x","hosts":["a.test"]}
POST   /secrets/{name}                              secrets        {"value":"x"}
DELETE /secrets/{name}                              secrets
GET    /snapshots                                   read
GET    /templates                                   read
GET    /v2/templates                                read
GET    /v2/templates/{name}                         read
PATCH  /v2/templates/{name}                         create
GET    /templates/aliases/{name}                    read
GET    /templates/{name}/builds                     read
GET    /templates/{name}/builds/{build}/status      read
GET    /templates/{name}/tags                       read
POST   /templates/tags                              create         {"target":"alice/kept","tags":["a"]}
DELETE /templates/tags                              create         {"name":"alice/kept","tags":["default"]}
DELETE /templates/{name}                            create
POST   /templates/{name}/builds                     create+exec    {}
GET    /templates/{name}/files/{hash}               create+exec
POST   /v3/templates                                create+exec    {"name":"alice/kept"}
POST   /v2/templates/{name}/builds/{build}          create+exec    {"fromTemplate":"base"}
GET    /builds                                      read
DELETE /builds/{build}                              create
GET    /build-cache                                 read
DELETE /build-cache                                 admin
DELETE /owners/{owner}/build-cache                  create
GET    /volumes                                     read
POST   /volumes                                     create         {"name":"alice/kept"}
GET    /volumes/{id}                                read
DELETE /volumes/{id}                                create
POST   /volumes/{id}/backups                        admin
POST   /backups/{id}/volume                         admin
GET    /volumecontent/{id}/path                     exec
PATCH  /volumecontent/{id}/path                     exec
DELETE /volumecontent/{id}/path                     exec
GET    /volumecontent/{id}/dir                      exec
POST   /volumecontent/{id}/dir                      exec
GET    /volumecontent/{id}/file                     exec
PUT    /volumecontent/{id}/file                     exec
GET    /volumecontent/{id}/tree                     exec
PUT    /volumecontent/{id}/tree                     exec
GET    /networks                                    read
GET    /gateway/damage                              admin
GET    /keys                                        admin
POST   /keys                                        admin          {"scopes":["admin"]}
DELETE /keys/{id}                                   admin
GET    /owners                                      admin
PATCH  /owners/{owner}/limits                       admin
GET    /nodes                                       admin
POST   /nodes/{node}/drain                          admin
DELETE /nodes/{node}/drain                          admin
DELETE /nodes/{node}                                admin
GET    /audit                                       admin
"#;

struct Route {
    method: &'static str,
    path: &'static str,
    needs: Vec<&'static str>,
    admits_limited_keys: bool,
    body: &'static str,
}

fn routes() -> Vec<Route> {
    let route = |line: &'static str| {
        let words: Vec<_> = line.split_whitespace().collect();
        Route {
            method: words[0],
            path: words[1],
            needs: words[2]
                .split('+')
                .filter(|word| !["grant", ANY_KEY].contains(word))
                .collect(),
            admits_limited_keys: words[2].ends_with("+grant"),
            body: words.get(3).unwrap_or(&""),
        }
    };
    ROUTES.trim().lines().map(route).collect()
}

impl Route {
    /// With these values for its parameters, and `1` for any other.
    fn at(&self, values: &[(&str, &str)]) -> String {
        let fill = |segment: &'static str| match segment.strip_prefix('{') {
            Some(name) => values
                .iter()
                .find(|(own, _)| *own == name.trim_end_matches('}'))
                .map_or("1", |(_, value)| value),
            None => segment,
        };
        let path = self.path.split('/').map(fill).collect::<Vec<_>>().join("/");
        path.replace("/who-can", "/who-can?target=a.example.test:443")
    }
}

#[test]
fn every_route_admits_just_the_keys_with_its_scopes() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let document = gateway.get("localhost", "/openapi.json", &[]).json();
    let mut served = BTreeSet::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        served.extend(
            methods
                .as_object()
                .unwrap()
                .keys()
                .map(|method| format!("{} {path}", method.to_uppercase())),
        );
    }
    let listed = BTreeSet::from_iter(
        routes()
            .iter()
            .map(|route| format!("{} {}", route.method, route.path)),
    );
    assert_eq!(
        served.symmetric_difference(&listed).collect::<Vec<_>>(),
        [""; 0]
    );

    // Each scope alone, each one missing, all of them, and an admin.
    let mut sets: Vec<Vec<&str>> = SCOPES.map(|scope| vec![scope]).into();
    sets.extend(SCOPES.map(|missing| {
        SCOPES
            .into_iter()
            .filter(|scope| *scope != missing)
            .collect()
    }));
    sets.extend([SCOPES.into(), vec!["admin"]]);
    let keys = Vec::from_iter(
        sets.iter()
            .map(|scopes| gateway.run(&format!("key create --scope {}", scopes.join(",")))),
    );
    for route in routes() {
        // Nothing has this name and the body is broken, so that no request changes anything.
        let status = |key: &str| {
            gateway
                .api_as(key, route.method, &route.at(&[]), "{")
                .status
        };
        let is_open = route.needs == [OPEN];
        assert_eq!(
            status("e2b_wrong") != 401,
            is_open,
            "{} {}",
            route.method,
            route.path
        );
        for (scopes, key) in sets.iter().zip(&keys) {
            let may = is_open
                || *scopes == ["admin"]
                || route
                    .needs
                    .iter()
                    .all(|need| need.split('|').any(|scope| scopes.contains(&scope)));
            let status = status(key);
            assert!(
                status < 500 && status != 401 && (status != 403) == may,
                "{} {} with {scopes:?}: {status}",
                route.method,
                route.path
            );
        }
    }
}

#[test]
fn no_route_shows_or_changes_what_another_owner_has() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let key_of = |owner| {
        gateway.run(&format!(
            "key create --owner {owner} --scope {}",
            SCOPES.join(",")
        ))
    };
    let alice = key_of("alice");
    gateway.run_as(&alice, "volume create kept");
    let id = gateway.run_as(&alice, "create --name kept --policy none --network kept");
    gateway.attempt_as(&alice, "exec kept -- getent hosts only-alice.example.test");
    gateway.run_as(&alice, "freeze kept");
    let version = gateway.run_as(&alice, "snapshot kept --name kept");
    assert_eq!(
        gateway
            .api_as(&alice, "PUT", "/policies/kept", "allow: [a.example.test]")
            .status,
        204
    );
    assert_eq!(
        gateway
            .api_as(
                &alice,
                "POST",
                "/secrets",
                r#"{"name": "kept", "value": "made-up"}"#
            )
            .status,
        201
    );
    let build = gateway
        .api_as(&alice, "POST", "/v3/templates", r#"{"name": "kept"}"#)
        .json()["buildID"]
        .clone();
    let values = |id, name| {
        [
            ("id", id),
            ("name", name),
            ("version", &*version),
            ("build", build.as_str().unwrap()),
            ("owner", "alice"),
        ]
    };

    let is_about_things = |route: &Route| {
        let is_about_gateway = [
            "/gateway",
            "/ceiling",
            "/key",
            "/metrics",
            "/limits",
            "/policy-reviews",
        ]
        .contains(&route.path);
        route.needs != [OPEN] && !is_about_gateway && !route.path.contains("/files/")
    };
    let reads = Vec::from_iter(routes().into_iter().filter(|route| {
        is_about_things(route)
            && route.method == "GET"
            && !route.needs.contains(&"exec")
            && route.needs != ["admin"]
    }));
    let as_alice_sees_it = || {
        let answers = reads.iter().map(|route| {
            let id = if route.path.starts_with("/volumes") {
                "kept"
            } else {
                &id
            };
            (
                route.path,
                gateway.api_as(&alice, "GET", &route.at(&values(id, "kept")), ""),
            )
        });
        Vec::from_iter(
            answers
                .inspect(|(path, answer)| assert_eq!(answer.status, 200, "{path}"))
                // A tally ends in the time at which it was made, and a volume in a new token.
                .map(|(_, answer)| {
                    let cut = |text: String, end| text.split(end).next().unwrap().to_owned();
                    ["\"until\":\"", "\"token\":"]
                        .into_iter()
                        .fold(answer.body, cut)
                }),
        )
    };
    let before = as_alice_sees_it();

    let guarded = gateway
        .guard("--name other", "echo ready; sleep 600")
        .start();
    wait_until("the other sandbox exists", || {
        guarded.stdout_so_far().contains("ready")
    });
    let grant = gateway
        .run("key create --owner alice --scope read,create,exec,policy,approve --sandbox other");
    for stranger in [key_of("bob"), key_of("default"), grant.clone()] {
        for route in routes().into_iter().filter(is_about_things) {
            for (id, name) in [
                (id.as_str(), "alice%2Fkept"),
                ("alice%2Fkept", "alice%2Fkept"),
                ("kept", "kept"),
            ] {
                // These make a thing of the stranger's own under that name.
                if name == "kept"
                    && (route.method == "PUT" && route.path.ends_with("{name}")
                        || route.method == "POST" && route.path == "/templates/{name}/builds")
                {
                    continue;
                }
                let answer = gateway.api_as(
                    &stranger,
                    route.method,
                    &route.at(&values(id, name)),
                    route.body,
                );
                let context = format!(
                    "{} {}: {answer:?}",
                    route.method,
                    route.at(&values(id, name))
                );
                match answer.status {
                    _ if stranger == grant && !route.admits_limited_keys => {
                        assert_eq!(answer.status, 403, "{context}")
                    }
                    403 => assert_eq!(route.needs, ["admin"], "{context}"),
                    200 => assert!(
                        !route.path.contains('{')
                            && !answer.body.contains("kept")
                            && !answer.body.contains("alice"),
                        "{context}"
                    ),
                    400 => assert!(
                        route.method == "PATCH"
                            || route.path == "/volumes"
                            || route.path.ends_with("/terminal")
                            || route.path.ends_with("/tunnel"),
                        "{context}"
                    ),
                    status => assert_eq!(status, 404, "{context}"),
                }
            }
        }
        for path in [
            "/sandboxes?owner=*",
            "/secrets?owner=bob2",
            &format!("/log?sandbox={id}"),
        ] {
            assert!(
                matches!(gateway.api_as(&stranger, "GET", path, "").status, 403 | 404),
                "{path}"
            );
        }
    }
    assert_eq!(as_alice_sees_it(), before);
    assert_eq!(gateway.api_as(&alice, "GET", "/metrics", "").status, 403);

    assert_eq!(
        gateway.api("GET", "/sandboxes?owner=alice", "").json()[0]["sandboxID"],
        json!(id)
    );
    assert!(!gateway.run("ls").contains(&id) && gateway.run("ls --all").contains(&id));
    assert_eq!(gateway.inspect("alice/kept")["owner"], "alice");
}
