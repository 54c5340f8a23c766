//! A tenant who takes all that its key allows, one resource after another. Any of it may be
//! refused; only its neighbour is judged.

use std::io::Write;
use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use super::Soak;
use crate::support::{Finished, Run, Started, Visitor, wait_until};

const SANDBOXES: &str = "greedy: refusals at a cap on sandboxes";
const DISK: &str = "greedy: freezes at the stored cap";
const POLICIES: &str = "greedy: large policies";
const BODIES: &str = "greedy: unfinished bodies";
const READERS: &str = "greedy: stalled log readers";
const UPLOADS: &str = "greedy: refusals of uploads";
const BUILDS: &str = "greedy: builds";
pub const ACHIEVEMENTS: [&str; 7] = [SANDBOXES, DISK, POLICIES, BODIES, READERS, UPLOADS, BUILDS];
const SIZE: &str = "--cpus 1 --memory 512M";
const MAX_SANDBOXES: usize = 3;
const CONNECTIONS: usize = 40;
const LARGE_POLICIES: usize = 8;
/// More than the volume holds.
const FILL: &str = "yes | head -c 9G >filler";

pub struct Greedy<'soak, 'world> {
    soak: &'soak Soak<'world>,
    key: String,
    /// Of another owner, since uploads stay for an hour and would keep this one at its cap.
    uploader: Visitor,
    uploaded: usize,
    turn: Turn,
    /// Kept open until the next step.
    connections: Vec<TcpStream>,
}

enum Turn {
    Sandboxes,
    Disk,
    Build(Started),
}

impl<'soak, 'world> Greedy<'soak, 'world> {
    pub fn move_in(soak: &'soak Soak<'world>) -> Self {
        let gateway = soak.gateway();
        let key_of = |owner| {
            let scopes = "--scope read,create,exec,policy";
            gateway.run(&format!("key create --owner {owner} {scopes}"))
        };
        let caps = format!("--sandboxes {MAX_SANDBOXES} --running 2 --templates 1");
        gateway.run(&format!("limit greedy {caps} --stored 400M"));
        gateway.run("limit uploader --stored 64M");
        let rule = |number| {
            let paths = Vec::from_iter((0..100).map(|path| format!("/{number}/{path}/**")));
            json!({"host": format!("host{number}.example.test"), "paths": paths})
        };
        let policy = json!({"allow": Vec::from_iter((0..200).map(rule))});
        gateway.write("large.json", &policy.to_string());
        std::fs::create_dir(gateway.path("build")).unwrap();
        let dockerfile = "FROM base\nRUN yes | head -c 100M >/filler";
        gateway.write("build/Dockerfile", dockerfile);
        let headers = [("Host", "api"), ("X-API-Key", &key_of("uploader"))];
        Greedy {
            soak,
            key: key_of("greedy"),
            uploader: Visitor::with(&gateway, &headers),
            uploaded: 0,
            turn: Turn::Sandboxes,
            connections: Vec::new(),
        }
    }

    pub fn step(&mut self) {
        self.connections.clear();
        self.store_policies();
        self.upload();
        match &mut self.turn {
            Turn::Sandboxes => self.create_sandboxes(),
            Turn::Disk => self.fill_disk(),
            Turn::Build(build) => {
                if !build.is_running() {
                    if build.stderr_so_far().contains("RUN") {
                        self.soak.count(BUILDS);
                    }
                    self.attempt("template rm large");
                    self.turn = Turn::Sandboxes;
                }
            }
        }
        // Last, since they use up what the key needs for the rest.
        self.stall_requests();
        sleep(Duration::from_secs(5));
    }

    /// Leaves the allocator with the spare pages that such requests make it keep.
    pub fn warm_up(&mut self) {
        for _ in 0..LARGE_POLICIES {
            self.store_policies();
        }
        self.stall_requests();
        self.connections.clear();
        wait_until("its key is served again", || {
            self.attempt("policy ls").code == Some(0)
        });
        self.remove_stored();
    }

    /// Gives back what the gateway would rightly keep.
    pub fn move_out(mut self) {
        self.connections.clear();
        if let Turn::Build(build) = std::mem::replace(&mut self.turn, Turn::Sandboxes) {
            build.finish();
        }
        self.attempt("kill --label greedy=yes");
        self.attempt("template rm large");
        self.remove_stored();
    }

    fn remove_stored(&self) {
        self.soak.gateway().run("template prune");
        for number in 0..LARGE_POLICIES {
            self.attempt(&format!("policy rm large{number}"));
        }
    }

    fn create_sandboxes(&mut self) {
        let writer = "--name writer --label greedy=yes";
        if self
            .attempt(&format!("create {SIZE} {writer} --if-missing"))
            .code
            != Some(0)
        {
            return;
        }
        // So that the others reach both caps.
        self.attempt("freeze writer");
        for _ in 0..MAX_SANDBOXES {
            self.attempt(&format!(
                "create {SIZE} --label greedy=yes --label spare=yes"
            ));
        }
        let api = self.api();
        let listed = api.get("/v2/sandboxes").ok().filter(|it| it.status == 200);
        let held = listed.map_or(0, |it| it.json().as_array().unwrap().len());
        assert!(held <= MAX_SANDBOXES, "it has {held} sandboxes");
        let refused = api.send("POST", "/sandboxes/writer/wake", b"");
        if held == MAX_SANDBOXES && refused.is_ok_and(|it| it.status == 429) {
            self.soak.count(SANDBOXES);
            self.turn = Turn::Disk;
        } else {
            // They may have been frozen meanwhile, and would then never fill the cap on running VMs.
            self.attempt("kill --label spare=yes");
        }
    }

    fn fill_disk(&mut self) {
        if self.attempt("kill --label spare=yes").code != Some(0) {
            return;
        }
        let woken = self.api().send("POST", "/sandboxes/writer/wake", b"");
        if !woken.is_ok_and(|it| it.status == 429 && it.body.contains("stored")) {
            let script = format!("flock -n lock sh -c '{FILL}'");
            self.command("exec writer -d -- sh -c").arg(script).finish();
            return;
        }
        let shown = serde_json::from_str::<Value>(&self.attempt("inspect writer --json").stdout);
        if shown.is_ok_and(|it| it["state"] != "running")
            && self.attempt("kill --label greedy=yes").code == Some(0)
        {
            self.soak.count(DISK);
            let build = "template build large --dockerfile build/Dockerfile --no-cache";
            self.turn = Turn::Build(self.command(&format!("{build} {SIZE}")).start());
        }
    }

    fn store_policies(&self) {
        let name = format!("large{}", fastrand::usize(..LARGE_POLICIES));
        if self.attempt(&format!("policy set {name} large.json")).code == Some(0) {
            self.soak.count(POLICIES);
        }
    }

    fn upload(&mut self) {
        for _ in 0..4 {
            self.uploaded += 1;
            let path = format!("/templates/any/files/{:064x}", self.uploaded);
            let sent = self.uploader.get(&path).and_then(|offer| {
                if offer.status != 201 {
                    return Ok(offer);
                }
                let url = offer.json()["url"].take();
                let (_, token) = url.as_str().unwrap().split_once("/uploads/").unwrap();
                let path = format!("/uploads/{token}");
                self.uploader.send("PUT", &path, &vec![0; 16 << 20])
            });
            if sent.is_ok_and(|it| it.status == 429) {
                return self.soak.count(UPLOADS);
            }
        }
    }

    fn stall_requests(&mut self) {
        let unfinished = format!("Content-Length: {}\r\n", 8 << 20);
        let body = vec![b' '; (8 << 20) - 1];
        self.stall(BODIES, "PUT /policies/unfinished", &unfinished, &body);
        self.stall(READERS, "GET /log?follow=true", "", b"");
    }

    /// Sends requests, and neither finishes them nor reads their answers.
    fn stall(&mut self, what: &'static str, request: &str, headers: &str, body: &[u8]) {
        let host = self.soak.gateway().host().clone();
        let key = &self.key;
        let head = format!("{request} HTTP/1.1\r\nHost: api\r\nX-API-Key: {key}\r\n{headers}\r\n");
        for _ in 0..CONNECTIONS {
            let Ok(mut stream) = host.enter(|| TcpStream::connect("127.0.0.1:7070")) else {
                return;
            };
            let timeout = Duration::from_millis(50);
            stream.set_write_timeout(Some(timeout)).unwrap();
            if stream.write_all(head.as_bytes()).is_ok() {
                let _ = stream.write_all(body);
                self.soak.count(what);
                self.connections.push(stream);
            }
        }
    }

    fn api(&self) -> Visitor {
        let headers = [("Host", "api"), ("X-API-Key", &self.key)];
        Visitor::with(&self.soak.gateway(), &headers)
    }

    fn command(&self, line: &str) -> std::process::Command {
        let arguments = Vec::from_iter(line.split(' '));
        let mut command = self.soak.gateway().command(&arguments);
        command.env("POSTERN_API_KEY", &self.key);
        command
    }

    fn attempt(&self, line: &str) -> Finished {
        self.command(line).finish()
    }
}
