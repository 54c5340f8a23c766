//! Examining, listing, making, moving and removing.

use serde_json::{Value, json};

use crate::fixture::Agent;

fn at(path: &str) -> Value {
    json!({ "path": path })
}

#[test]
fn stat_describes_files_links_and_pipes() {
    let agent = Agent::new();
    agent.sh("printf hello > a; chmod 4750 a; touch -d '2020-02-29 12:00:00.5 UTC' a");
    agent.sh("ln -s a link; ln -s nowhere broken; mkfifo pipe");
    let path = agent.home.join("a");
    let expected = json!({
        "name": "a", "path": path, "type": "FILE_TYPE_FILE", "size": "5", "mode": 0o750,
        "permissions": "-rwsr-x---", "owner": "user", "group": "61000", "isSymlink": false,
        "modifiedTime": "2020-02-29T12:00:00.500000000Z",
    });
    for spelling in ["a", "~/a", "./x/../a", path.to_str().unwrap()] {
        assert_eq!(agent.files("Stat", at(spelling))["entry"], expected);
    }
    let summary = |name| {
        let entry = &agent.files("Stat", at(name))["entry"];
        json!([entry["type"], entry["isSymlink"], entry["symlinkTarget"]])
    };
    assert_eq!(summary("link"), json!(["FILE_TYPE_FILE", true, path]));
    assert_eq!(
        summary("broken"),
        json!(["FILE_TYPE_SYMLINK", true, "nowhere"])
    );
    assert_eq!(
        summary("pipe"),
        json!(["FILE_TYPE_UNSPECIFIED", false, null])
    );
    for missing in ["b", "a/b"] {
        assert_eq!(agent.files("Stat", at(missing))["code"], "not_found");
    }
    assert_eq!(agent.files("Stat", at("a\0"))["code"], "invalid_argument");
}

#[test]
fn a_listing_is_sorted_and_stops_at_its_depth_and_at_links() {
    let agent = Agent::new();
    agent.sh(
        "mkdir -p top/b/c/d; touch top/a top/z top/b/$'\\xff'; ln -s .. top/b/up; ln -s top in",
    );
    let names = |path, depth| {
        let listing = agent.files("ListDir", json!({ "path": path, "depth": depth }));
        let entries = listing["entries"].as_array().unwrap().iter();
        let names = entries.map(|entry| entry["name"].as_str().unwrap());
        names.collect::<Vec<_>>().join(" ")
    };
    assert_eq!(names("top", 0), "a b z");
    assert_eq!(names("in", 2), "a b c up \u{fffd} z");
    assert_eq!(names("top/", 99), "a b c d up \u{fffd} z");
    assert_eq!(names("top/b/c/d", 1), "");
    assert_eq!(agent.files("ListDir", at("no"))["code"], "not_found");
    assert_eq!(
        agent.files("ListDir", at("top/a"))["code"],
        "invalid_argument"
    );
}

#[test]
fn an_oversized_listing_is_refused() {
    let agent = Agent::new();
    let deep = vec!["d".repeat(250); 15].join("/");
    agent.sh(&format!(
        "mkdir -p {deep}; cd {deep}; seq 4500 | xargs touch"
    ));
    let refusal = agent.files("ListDir", at(&deep));
    assert_eq!(refusal["code"], "resource_exhausted");
}

#[test]
fn folders_are_made_moved_and_removed() {
    let agent = Agent::new();
    let made = agent.files("MakeDir", at("a/b"));
    assert_eq!(made["entry"]["type"], "FILE_TYPE_DIRECTORY");
    assert_eq!(agent.files("MakeDir", at("a"))["code"], "already_exists");
    agent.sh("touch a/b/file; mkdir kept; touch kept/file; ln -s kept link");
    for blocked in ["a/b/file", "a/b/file/c"] {
        assert_eq!(
            agent.files("MakeDir", at(blocked))["code"],
            "invalid_argument"
        );
    }

    let rename = |from, to| agent.files("Move", json!({ "source": from, "destination": to }));
    assert_eq!(rename("a", "x/y")["entry"]["name"], "y");
    assert_eq!(rename("a", "unmade/y")["code"], "not_found");
    assert_eq!(rename("x", "kept")["code"], "invalid_argument");
    assert_eq!(agent.sh("stat -c %u x x/y x/y/b | uniq"), "61000");

    assert_eq!(agent.files("Remove", json!({}))["code"], "invalid_argument");
    for path in ["x", "x", "link/"] {
        assert_eq!(agent.files("Remove", at(path)), json!({}));
    }
    assert_eq!(agent.sh("find . | xargs"), ". ./kept ./kept/file");
}
