//! An agent on a loopback port, with a folder of its own for a root and a kernel that takes notes.

use std::fs;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigHandler, Signal, signal};
use postern_guest::{Config, Kernel};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::client::{Headers, Outcome, Request, Response, TIMEOUT, base64, envelope};

pub const UNARY: (&str, &str) = ("Content-Type", "application/json");
pub const RAW: (&str, &str) = ("Content-Type", "application/octet-stream");
pub const STREAMING: (&str, &str) = ("Content-Type", "application/connect+json");

pub const USER_ID: u32 = 61_000;

pub struct Agent {
    pub address: SocketAddr,
    pub root: PathBuf,
    /// The home folder of `user`.
    pub home: PathBuf,
    kernel: Notes,
    serves_us: bool,
    server: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Agent {
    pub fn new() -> Agent {
        Agent::for_gateway(Ipv4Addr::LOCALHOST.into())
    }

    pub fn for_gateway(gateway: IpAddr) -> Agent {
        assert!(nix::unistd::geteuid().is_root(), "run these tests as root");
        // A shell's background job ignores SIGINT, and commands would inherit that.
        // SAFETY: it installs no handler.
        unsafe { signal(Signal::SIGINT, SigHandler::SigDfl) }.unwrap();
        let root = nix::unistd::mkdtemp("/tmp/postern-guest-XXXXXX").unwrap();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let mut agent = Agent {
            address: listener.local_addr().unwrap(),
            home: root.join("home"),
            root,
            kernel: Notes::default(),
            serves_us: gateway == Ipv4Addr::LOCALHOST,
            server: None,
        };
        agent.add_accounts();

        let config = Config {
            gateway,
            root: agent.root.clone(),
            kernel: Box::new(agent.kernel.clone()),
        };
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(|| serve_until(listener, config, stopped));
        agent.server = Some((stop, thread));
        agent
    }

    fn add_accounts(&self) {
        fs::set_permissions(&self.root, fs::Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(&self.home).unwrap();
        chown(&self.home, Some(USER_ID), Some(USER_ID)).unwrap();
        let home = self.home.display();
        let user = format!("user:x:{USER_ID}:{USER_ID}::{home}:/bin/bash\n");
        self.write("etc/passwd", &format!("root:x:0:0::/:/bin/sh\n{user}"));
        self.write(
            "etc/group",
            "crew:x:61001:a,user\nothers:x:61002:username\n",
        );
    }

    pub fn write(&self, path: &str, text: &str) {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.root.join(path)).unwrap()
    }

    /// What the agent has asked of the kernel since the last call.
    pub fn kernel_calls(&self) -> Vec<String> {
        std::mem::take(&mut self.kernel.0.lock().unwrap())
    }

    pub fn open(&self, call: &str, headers: Headers) -> Request {
        let target = format!("POST /process.Process/{call}");
        Request::open(self.address, &target, headers)
    }

    pub fn call(&self, call: &str, message: Value) -> Value {
        let request = self.open(call, &[UNARY]);
        request.finish(message.to_string().as_bytes()).json()
    }

    pub fn stream(&self, call: &str, message: Value, headers: Headers) -> Response {
        let request = self.open(call, &[&[STREAMING], headers].concat());
        request.finish(&envelope(&message))
    }

    /// A unary call of the filesystem service.
    pub fn files(&self, call: &str, message: Value) -> Value {
        let target = format!("POST /filesystem.Filesystem/{call}");
        let request = Request::open(self.address, &target, &[UNARY]);
        request.finish(message.to_string().as_bytes()).json()
    }

    pub fn get(&self, path: &str, headers: Headers) -> Response {
        Request::without_body(self.address, &format!("GET {path}"), headers).response()
    }

    pub fn upload(&self, query: &str, headers: Headers, body: &[u8]) -> Response {
        Request::open(self.address, &format!("POST /files?{query}"), headers).finish(body)
    }

    /// Runs a script in the user's home, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let outcome = self.run(&format!("set -e; umask 022; {script}"));
        assert_eq!(outcome.end["exitCode"], 0, "{outcome:?}");
        outcome.text().trim_end().into()
    }

    pub fn start(&self, message: Value) -> Response {
        self.stream("Start", message, &[])
    }

    pub fn run(&self, script: &str) -> Outcome {
        self.start(shell(script)).outcome()
    }

    pub fn send_line(&self, pid: u64) {
        let input = json!({ "process": { "pid": pid }, "input": { "stdin": base64("\n") } });
        assert_eq!(self.call("SendInput", input), json!({}));
    }

    pub fn running(&self) -> Vec<Value> {
        let list = self.call("List", json!({}));
        list["processes"].as_array().unwrap().clone()
    }

    /// Posts a valid `/init` with `fields` laid over it.
    pub fn init(&self, fields: Value) -> Response {
        let valid = json!({ "time": "1", "entropy": base64([7; 32]), "hostname": "box" });
        let body = with(valid, fields).to_string();
        Request::open(self.address, "POST /init", &[UNARY]).finish(body.as_bytes())
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.server.take() {
            if self.serves_us {
                for process in self.running() {
                    let kill = json!({ "process": { "pid": process["pid"] }, "signal": 9 });
                    self.call("SendSignal", kill);
                }
            }
            drop(stop);
            let _ = thread.join();
        }
        let _ = fs::remove_dir_all(&self.root);
    }
}

fn serve_until(listener: TcpListener, config: Config, stopped: oneshot::Receiver<()>) {
    listener.set_nonblocking(true).unwrap();
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().build().unwrap().block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        tokio::select! {
            Err(error) = postern_guest::serve(listener, config) => panic!("{error}"),
            _ = stopped => {}
        }
    });
}

/// Bytes that do not repeat.
pub fn noise(length: usize) -> Vec<u8> {
    let mut state = 1u64;
    let mut next = || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (state >> 56) as u8
    };
    (0..length).map(|_| next()).collect()
}

/// A `Start` message.
pub fn shell(script: &str) -> Value {
    json!({ "process": { "cmd": "bash", "args": ["-c", script] } })
}

pub fn with(mut message: Value, fields: Value) -> Value {
    for (name, value) in fields.as_object().unwrap() {
        message[name] = value.clone();
    }
    message
}

#[track_caller]
pub fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// A zombie counts as dead.
pub fn is_alive(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[derive(Clone, Default)]
struct Notes(Arc<Mutex<Vec<String>>>);

impl Notes {
    fn note(&self, call: String) -> io::Result<()> {
        self.0.lock().unwrap().push(call);
        Ok(())
    }
}

impl Kernel for Notes {
    fn set_clock(&self, since_epoch: Duration) -> io::Result<()> {
        self.note(format!("clock {}", since_epoch.as_nanos()))
    }

    fn slew_clock(&self, micros: i64) -> io::Result<()> {
        self.note(format!("slew {micros}"))
    }

    fn reseed(&self, entropy: &[u8]) -> io::Result<()> {
        self.note(format!("reseed {}", entropy.len()))
    }

    fn set_hostname(&self, name: &str) -> io::Result<()> {
        self.note(format!("hostname {name}"))
    }

    fn abort_connections(&self) -> io::Result<()> {
        self.note("abort".into())
    }
}
