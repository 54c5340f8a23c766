//! `POST /files`.

use std::fs;
use std::io::Read;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use serde_json::json;

use crate::client::Request;
use crate::fixture::{Agent, RAW, noise, wait_until};

const FORM: (&str, &str) = ("Content-Type", "multipart/form-data; boundary=cut");
const GZIP: (&str, &str) = ("Content-Encoding", "gzip");

fn form(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut body = b"--cut\r\nContent-Disposition: form-data; name=\"other\"\r\n\r\n1\r\n".to_vec();
    for (name, content) in files {
        let disposition = format!("form-data; name=\"file\"; filename=\"{name}\"");
        body.extend(format!("--cut\r\nContent-Disposition: {disposition}\r\n\r\n").bytes());
        body.extend([content, &b"\r\n"[..]].concat());
    }
    [&body[..], b"--cut--\r\n"].concat()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    let mut encoder = flate2::read::GzEncoder::new(bytes, flate2::Compression::fast());
    encoder.read_to_end(&mut packed).unwrap();
    packed
}

#[test]
fn every_encoding_writes_the_same_bytes() {
    let (agent, content) = (Agent::new(), noise(3 << 20));
    let multipart = form(&[("ignored", &content)]);
    let cases = [
        (vec![RAW], content.clone()),
        (vec![RAW, GZIP], gzip(&content)),
        (vec![FORM, GZIP], gzip(&multipart)),
        (vec![FORM], multipart),
    ];
    for (headers, body) in cases {
        let path = agent.home.join("new/folder/a b");
        let written = agent.upload("path=new/folder/a+b", &headers, &body).json();
        assert_eq!(
            written,
            json!([{ "name": "a b", "type": "file", "path": path }])
        );
        assert!(fs::read(path).unwrap() == content);
        assert_eq!(
            agent.sh("stat -c %u:%a new/folder/*; rm -r new; ls -A"),
            "61000:644"
        );
    }
}

#[test]
fn a_form_names_its_files_by_whole_paths() {
    let agent = Agent::new();
    let absolute = format!("{}/outside/b", agent.root.display());
    let files: [(_, &[u8]); 3] = [
        ("d/%22é%22 100%", b"\r\n--cu"),
        (&absolute, b"b"),
        ("c", b""),
    ];
    let written = agent.upload("", &[FORM], &form(&files)).json();
    assert_eq!(written.as_array().unwrap().len(), 3, "{written}");
    assert_eq!(agent.read("home/d/\"é\" 100%"), "\r\n--cu");
    assert_eq!(agent.read("outside/b"), "b");
    assert_eq!(agent.read("home/c"), "");
}

#[test]
fn overwriting_keeps_the_mode_follows_links_and_replaces_metadata() {
    let agent = Agent::new();
    agent.sh("echo old > run; chmod 4755 run; ln -s run link");
    let upload =
        |query: &str, headers: &[_]| agent.upload(query, &[&[RAW], headers].concat(), b"new");
    let metadata = || agent.files("Stat", json!({ "path": "run" }))["entry"]["metadata"].clone();

    let written = upload(
        "path=run",
        &[("X-Metadata-Author", "Me"), ("X-Metadata-b", "")],
    );
    assert_eq!(
        written.json()[0]["metadata"],
        json!({ "author": "Me", "b": "" })
    );
    assert_eq!(metadata(), json!({ "author": "Me", "b": "" }));
    upload("path=link", &[("X-Metadata-c", "1")]);
    assert_eq!(metadata(), json!({ "c": "1" }));
    assert_eq!(
        agent.sh("stat -c %a run; readlink link; cat run"),
        "755\nrun\nnew"
    );

    upload(
        &format!("path={}/run&username=root", agent.home.display()),
        &[],
    );
    assert_eq!(metadata(), json!(null));
    upload("path=link", &[]);
    assert_eq!(agent.sh("stat -c %u run"), "0");
}

#[test]
fn a_failed_upload_changes_nothing() {
    let agent = Agent::new();
    agent.sh("echo precious > a; mkfifo pipe");
    let (packed, long) = (gzip(&noise(9999)), "x".repeat(5000));
    let unfinished = form(&[("a", b"1"), ("b", b"2")]);
    let cases = [
        ("path=a", vec![RAW, GZIP], packed[..5000].to_vec()),
        (
            "path=a",
            vec![RAW, GZIP],
            packed[..packed.len() - 1].to_vec(),
        ),
        ("path=a", vec![RAW, GZIP], b"not gzip at all".to_vec()),
        ("path=a", vec![RAW, ("Content-Encoding", "br")], vec![1]),
        ("path=a", vec![RAW, ("X-Metadata-a", &long)], vec![1]),
        ("path=a", vec![("Content-Type", "text/plain")], vec![1]),
        ("path=a/b", vec![RAW], vec![1]),
        ("path=pipe", vec![RAW], noise(4 << 20)),
        ("path=.", vec![RAW], vec![1]),
        ("", vec![RAW], vec![1]),
        ("path=a", vec![FORM], form(&[("b", b"1"), ("c", b"2")])),
        ("", vec![FORM], form(&[("a", b"1"), ("pipe", b"2")])),
        ("", vec![FORM], unfinished[..unfinished.len() - 8].to_vec()),
        ("", vec![FORM], form(&[(&"n".repeat(4 << 20), b"1")])),
        ("", vec![FORM], form(&[])),
    ];
    for (index, (query, headers, body)) in cases.into_iter().enumerate() {
        let refusal = agent.upload(query, &headers, &body).json();
        assert_eq!(refusal["code"], 400, "{index}: {refusal}");
        assert_eq!(agent.sh("ls -A; cat a"), "a\npipe\nprecious", "{index}");
    }
}

#[test]
fn an_upload_that_is_cut_off_changes_nothing() {
    let agent = Agent::new();
    agent.sh("echo precious > a");
    let names = || fs::read_dir(&agent.home).unwrap().count();
    for by_the_agent in [false, true] {
        let mut request = Request::open(agent.address, "POST /files?path=a", &[RAW]);
        request.send(b"half");
        wait_until("the upload has begun", || names() == 2);
        match by_the_agent {
            true => assert_eq!(agent.init(json!({ "dropConnections": true })).status, 204),
            false => drop(request),
        }
        wait_until("the draft is gone", || names() == 1);
        assert_eq!(agent.read("home/a"), "precious\n");
    }
}

#[test]
fn a_full_disk_is_507_and_gets_its_space_back() {
    let test = || {
        let none = None::<&str>;
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
        let agent = Agent::new();
        let (kind, flags) = (Some("tmpfs"), MsFlags::empty());
        mount(kind, &agent.home, kind, flags, Some("size=1m")).unwrap();
        agent.write("home/a", "precious");
        assert_eq!(agent.upload("path=a", &[RAW], &noise(8 << 20)).status, 507);
        assert_eq!(agent.read("home/a"), "precious");
        // A child that another test is starting may still have the draft open.
        wait_until("the space is back", || {
            agent.upload("path=b", &[RAW], &noise(900_000)).status == 200
        });
        umount2(&agent.home, MntFlags::MNT_DETACH).unwrap();
    };
    // The mount exists only for this thread and those that it starts.
    std::thread::spawn(test).join().unwrap();
}
