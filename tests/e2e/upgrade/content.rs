//! One of everything that a home holds, written by the release and checked by today's gateway.
//!
//! The owner `dev` has the template `app` and these sandboxes, each with its name in `/note`.
//!
//! | Sandbox | Is |
//! |---|---|
//! | `origin` | Frozen, after the snapshot `golden` and the fork were taken from it |
//! | `fork` | Frozen |
//! | `gone` | Killed after a backup |
//! | `live` | Running |

use std::collections::BTreeMap;
use std::fs;

use chrono::{DateTime, Utc};
use postern_harness::{Origin, World};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::release;
use crate::support::{Gateway, Run, assert_contains};

pub const DEVS_SECRET: &str = "made-up-key-of-dev";
const ADMINS_SECRET: &str = "made-up-key-of-the-admin";
const API: &str = "api.example.test";
const POLICY: &str = "
allow: [{name: reading, host: api.example.test, methods: [GET], credential: api}]
credentials: {api: {secret: api, as: bearer}}
";
/// Prints `200 403` under that policy.
pub const CALLS: &str = "for method in GET DELETE; do
    curl -so /dev/null -w '%{http_code} ' -X $method https://api.example.test/
done";
/// Today's gateway must answer these with all that the release did.
const LISTINGS: [&str; 13] = [
    "inspect dev/origin --json",
    "inspect dev/fork --json",
    "versions dev/origin --json",
    "versions dev/fork --json",
    "template ls --all --json",
    "secret ls --all --json",
    "policy ls --all --json",
    "policy show team",
    "policy show --sandbox dev/fork",
    "key ls --json",
    "backups --json",
    "audit --json",
    "log caller --json",
];

/// What the template is made of.
pub trait Guest {
    const DOCKERFILE: &str;
    const BACKS_UP_MEMORY: bool;

    /// Called for each new sandbox, and for `origin` once more between its snapshot and its fork.
    fn visit(gateway: &Gateway, id: &str, token: &str);
}

/// What the release told its users.
#[derive(Serialize, Deserialize)]
pub struct Content {
    pub written_at: DateTime<Utc>,
    /// By the sandbox's name.
    pub sandboxes: BTreeMap<String, Sandbox>,
    pub devs_key: String,
    admin_key: String,
    bound_key: String,
    deleted_key: String,
    link: String,
    backup: String,
    authority: String,
    listings: BTreeMap<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: String,
    pub token: String,
}

pub fn start_origin(world: &World) -> Origin {
    world.https(API).start().unwrap()
}

pub fn note_of(name: &str) -> String {
    format!("the note of {name}")
}

impl Content {
    pub fn write<G: Guest>(gateway: &Gateway) -> Content {
        let as_admin = |line: &str| release::run(gateway, line);
        let as_holder = |key: &str, line: &str, input: &str| {
            let mut command = release::command(gateway, line);
            command.env("POSTERN_API_KEY", key);
            let finished = command.start_with(input.as_bytes()).finish();
            finished.expect_code(0).stdout.trim().to_owned()
        };
        let new_key = |flags: &str| as_admin(&format!("key create --owner dev --scope {flags}"));
        let admin_key = gateway.key();
        let devs_key = new_key("read,create,exec,policy,secrets");
        let as_dev = |line: &str| as_holder(&devs_key, line, "");

        gateway.write("policy.yaml", POLICY);
        for (key, secret) in [(&admin_key, ADMINS_SECRET), (&devs_key, DEVS_SECRET)] {
            as_holder(key, &format!("secret set api --host {API}"), secret);
            as_holder(key, "policy set team policy.yaml", "");
        }
        let bound_key = new_key("read,create --policy dev/team");
        let deleted_key = new_key("read --name deleted");
        let keys: Vec<Value> = serde_json::from_str(&as_admin("key ls --json")).unwrap();
        let deleted = keys.iter().find(|key| key["name"] == "deleted").unwrap();
        as_admin(&format!("key rm {}", deleted["id"].as_str().unwrap()));
        as_admin("limit dev --sandboxes 4");
        let mut caller = release::command(gateway, "guard --name caller --policy team -- sh -c");
        assert_eq!(caller.arg(CALLS).succeed(), "200 403");

        gateway.write("app/Dockerfile", G::DOCKERFILE);
        as_dev("template build app --dockerfile app/Dockerfile --cpus 1 --memory 256M");
        let mut sandboxes = BTreeMap::new();
        let mut make = |name: &str, line: &str| {
            let id = as_dev(&format!("{line} --name {name} --idle never"));
            gateway.write("note", &note_of(name));
            as_dev(&format!("cp note {name}:/note"));
            let token = as_dev(&format!("token {name}"));
            G::visit(gateway, &id, &token);
            let sandbox = Sandbox { id, token };
            sandboxes.insert(name.to_owned(), sandbox.clone());
            sandbox
        };
        let create = "create --template app --policy team --label kept=yes --env KEPT=yes";
        let origin = make("origin", create);
        as_dev("snapshot origin --name golden");
        G::visit(gateway, &origin.id, &origin.token);
        make("fork", "fork origin");
        as_dev("freeze origin");
        as_dev("freeze fork");
        make("gone", create);
        if !G::BACKS_UP_MEMORY {
            as_dev("freeze gone --disk-only");
        }
        let backup = as_admin("backup dev/gone");
        as_dev("kill gone");
        make("live", create);

        let listing = |line: &str| (line.to_owned(), parse(&as_admin(line)));
        Content {
            written_at: Utc::now(),
            link: as_dev("url origin 8000 --ttl 14d"),
            authority: authority_of(gateway),
            listings: LISTINGS.into_iter().map(listing).collect(),
            backup,
            sandboxes,
            devs_key,
            admin_key,
            bound_key,
            deleted_key,
        }
    }

    /// Call first, since it compares the audit and the log.
    pub fn expect_listings(&self, gateway: &Gateway) {
        for (line, released) in &self.listings {
            assert!(![Value::Null, parse("[]")].contains(released), "{line}");
            let todays = parse(&gateway.run(line));
            assert!(
                includes(&todays, released),
                "`{line}` said\n{released:#}\nand says\n{todays:#}"
            );
        }
        assert_eq!(authority_of(gateway), self.authority);
    }

    pub fn expect_keys(&self, gateway: &Gateway) {
        let status = |key, path| gateway.api_as(key, "GET", path, "").status;
        assert_eq!(status(&self.admin_key, "/audit"), 200);
        assert_eq!(status(&self.devs_key, "/audit"), 403);
        assert_eq!(status(&self.deleted_key, "/sandboxes"), 401);
        assert_contains(&gateway.run_as(&self.bound_key, "ls"), "origin");
        gateway.refuses_as(&self.bound_key, "token origin", "scope exec");
    }

    pub fn expect_enforcement(&self, gateway: &Gateway, origin: &Origin) {
        assert_eq!(gateway.guard("--policy team", CALLS).succeed(), "200 403");
        expect_secret(origin, ADMINS_SECRET);
    }

    /// Only within the link's 14 days.
    pub fn expect_link(&self, gateway: &Gateway) {
        let url = self.link.strip_prefix("http://").unwrap();
        let (host, path) = url.split_at(url.find('/').unwrap());
        let opened = gateway.get(host, path, &[]);
        assert!((300..400).contains(&opened.status), "{opened:?}");
        assert_eq!(gateway.get(host, "/", &[]).status, 403);
    }

    /// Brings `gone` back, which fills its owner's cap.
    pub fn restore(&self, gateway: &Gateway) {
        gateway.run(&format!("restore {}", self.backup));
        self.expect_note(gateway, "gone", "gone");
        let create = r#"{"templateID": "golden"}"#;
        let refused = gateway.api_as(&self.devs_key, "POST", "/sandboxes", create);
        assert_eq!(refused.status, 429, "{refused:?}");
    }

    #[track_caller]
    pub fn expect_note(&self, gateway: &Gateway, sandbox: &str, author: &str) {
        gateway.run_as(&self.devs_key, &format!("cp {sandbox}:/note note"));
        let note = fs::read_to_string(gateway.path("note")).unwrap();
        assert_eq!(note, note_of(author));
    }
}

#[track_caller]
pub fn expect_secret(origin: &Origin, secret: &str) {
    let request = origin.requests().pop().unwrap();
    assert_eq!(request.method, "GET");
    let expected = format!("Bearer {secret}");
    assert_eq!(request.header("authorization"), Some(&*expected));
}

fn authority_of(gateway: &Gateway) -> String {
    fs::read_to_string(gateway.home().join("ca/authority.pem")).unwrap()
}

/// JSON, JSON Lines or text.
fn parse(output: &str) -> Value {
    let lines = || output.lines().map(serde_json::from_str::<Value>).collect();
    let parsed = serde_json::from_str(output).or_else(|_| lines());
    parsed.unwrap_or_else(|_| output.into())
}

/// Equal, but for fields and items that are new.
fn includes(todays: &Value, released: &Value) -> bool {
    // Times are stored in milliseconds.
    let time = |value: &Value| {
        let time = DateTime::parse_from_rfc3339(value.as_str()?);
        Some(time.ok()?.timestamp_millis())
    };
    match (todays, released) {
        (_, Value::Null) => true,
        (_, Value::Object(fields)) => fields
            .iter()
            // That one follows the uploads.
            .all(|(name, it)| name == "safe_version" || includes(&todays[name], it)),
        (Value::Array(todays), Value::Array(released)) => released
            .iter()
            .all(|it| todays.iter().any(|todays| includes(todays, it))),
        _ => todays == released || time(released).is_some_and(|it| time(todays) == Some(it)),
    }
}
