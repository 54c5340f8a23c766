//! A gateway in the host namespace of a world, with a home of its own.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::{Namespace, World};
use http_body_util::Full;
use serde_json::Value;
use tempfile::TempDir;

use super::run::Started;
use super::{Answer, Finished, Run, binary, http, wait_until, worker};

/// Each world has its own ports, so every gateway takes the default.
const ADDRESS: &str = "127.0.0.1:7070";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Gateway<'world> {
    world: &'world World,
    host: Namespace,
    folder: TempDir,
    flags: Vec<String>,
    running: Option<Started>,
}

impl<'world> Gateway<'world> {
    pub fn start(world: &'world World) -> Self {
        Gateway::start_with(world, &[])
    }

    pub fn start_with(world: &'world World, flags: &[&str]) -> Self {
        let mut gateway = Gateway::stopped(world, flags);
        gateway.up();
        gateway
    }

    pub fn stopped(world: &'world World, flags: &[&str]) -> Self {
        // Beside the base image, which can then be linked and need not be copied.
        let cache = cache();
        let prepared = cache.join("base").exists();
        assert!(prepared, "there is no base image; run `postern prepare`");
        let mut folder = tempfile::Builder::new();
        let readable = std::os::unix::fs::PermissionsExt::from_mode(0o755);
        Gateway {
            world,
            host: world.host().clone(),
            folder: folder
                .prefix("test-")
                .permissions(readable)
                .tempdir_in(cache)
                .unwrap(),
            flags: flags.iter().map(|flag| (*flag).to_owned()).collect(),
            running: None,
        }
    }

    /// In place of the world's first host.
    pub fn on(mut self, host: Namespace) -> Self {
        self.host = host;
        self
    }

    pub fn host(&self) -> &Namespace {
        &self.host
    }

    pub fn up_command(&self) -> Command {
        self.up_command_of(&binary())
    }

    pub fn up_command_of(&self, program: &Path) -> Command {
        let mut up = self.command_of(program, &["up", "--worker", &worker()]);
        up.args(["--resolver", &self.world.dns().address().to_string()]);
        up.arg("--upstream-ca").arg(self.world.ca().file());
        up.args(&self.flags);
        up
    }

    pub fn up(&mut self) {
        self.up_as(self.up_command());
    }

    pub fn up_as(&mut self, mut up: Command) {
        let mut running = up.start();
        wait_until("the gateway starts", || {
            assert!(running.is_running(), "{}", running.stderr_so_far());
            running.stderr_so_far().contains("Worker")
        });
        self.running = Some(running);
        let health = self.get("localhost", "/health", &[]);
        let is_full = health.body.contains("disk is full");
        assert_eq!(health.status, if is_full { 503 } else { 200 });
    }

    /// As a service manager would.
    pub fn stop(&mut self) {
        let mut running = self.running.take().unwrap();
        running.process.terminate().unwrap();
        running.finish().expect_code(0);
    }

    pub fn crash(&mut self) {
        let mut running = self.running.take().unwrap();
        running.process.kill().unwrap();
        running.finish();
    }

    pub fn kill_workers(&self) {
        kill_workers(&self.home());
    }

    pub fn world(&self) -> &'world World {
        self.world
    }

    pub fn pid(&self) -> u32 {
        self.running.as_ref().unwrap().process.id()
    }

    pub fn output(&self) -> String {
        self.running.as_ref().unwrap().stderr_so_far()
    }

    /// Waits for it, since a state can show before its line is written.
    #[track_caller]
    pub fn says(&self, text: &str) {
        wait_until(text, || self.output().contains(text));
    }

    pub fn home(&self) -> PathBuf {
        self.path("home")
    }

    /// In the working folder of every command.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: &str) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        self.command_of(&binary(), arguments)
    }

    fn command_of(&self, program: &Path, arguments: &[&str]) -> Command {
        let mut command = self.host.command(program);
        for (name, _) in std::env::vars() {
            if name.starts_with("SUDO_")
                || (name.starts_with("POSTERN_") && name != "POSTERN_CACHE")
            {
                command.env_remove(name);
            }
        }
        command.env("POSTERN_HOME", self.home());
        // It writes files there, which must go with the test.
        if arguments.first() == Some(&"env") {
            command.env("POSTERN_CACHE", self.path("env-cache"));
        }
        command.current_dir(self.folder.path()).args(arguments);
        command
    }

    /// Runs `postern` with these space-separated arguments.
    pub fn attempt(&self, line: &str) -> Finished {
        self.command(&line.split(' ').collect::<Vec<_>>()).finish()
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.attempt(line).expect_code(0).stdout.trim().to_owned()
    }

    /// A shell script in a sandbox.
    pub fn shell(&self, sandbox: &str, script: &str) -> Command {
        self.command(&["exec", sandbox, "--", "sh", "-c", script])
    }

    pub fn detach(&self, sandbox: &str, program: &[&str]) {
        self.command(&["exec", sandbox, "-d", "--"])
            .args(program)
            .succeed();
    }

    /// A shell script on the host, under `guard` with these space-separated flags.
    pub fn guard(&self, flags: &str, script: &str) -> Command {
        let mut command = self.command(&["guard"]);
        command
            .args(flags.split_whitespace())
            .args(["--", "sh", "-c", script]);
        command
    }

    pub fn set_secret(&self, name: &str, hosts: &str, value: &str) {
        let mut command = self.command(&["secret", "set", name, "--host"]);
        command.args(hosts.split(' '));
        let line = format!("{value}\n");
        command.start_with(line.as_bytes()).finish().expect_code(0);
    }

    /// Asserts that `postern` fails and says this.
    #[track_caller]
    pub fn refuses(&self, line: &str, reason: &str) {
        super::assert_contains(&self.attempt(line).expect_code(1).stderr, reason);
    }

    pub fn inspect(&self, sandbox: &str) -> Value {
        serde_json::from_str(&self.run(&format!("inspect {sandbox} --json"))).unwrap()
    }

    pub fn state(&self, sandbox: &str) -> String {
        self.inspect(sandbox)["state"].as_str().unwrap().to_owned()
    }

    /// Newest first.
    pub fn versions(&self, sandbox: &str) -> Vec<Value> {
        serde_json::from_str(&self.run(&format!("versions {sandbox} --json"))).unwrap()
    }

    /// The names in a folder of the home.
    pub fn entries(&self, folder: &str) -> BTreeSet<String> {
        let entries = fs::read_dir(self.home().join(folder)).unwrap().flatten();
        entries
            .map(|entry| entry.file_name().into_string().unwrap())
            .collect()
    }

    pub fn log(&self, arguments: &str) -> Vec<Value> {
        let lines = self.run(format!("log --json {arguments}").trim());
        lines
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// The log without the second record that slow traffic has, of its being open.
    pub fn ended(&self, arguments: &str) -> Vec<Value> {
        let mut records = self.log(arguments);
        records.retain(|it| it["outcome"] != "open");
        records
    }

    /// The `Host` of a port URL.
    pub fn port_host(&self, sandbox: &str, port: u16) -> String {
        let url = self.run(&format!("url {sandbox} {port} --plain"));
        url.strip_prefix("http://").unwrap().to_owned()
    }

    pub fn get(&self, host: &str, path: &str, headers: &[(&str, &str)]) -> Answer {
        self.get_at_once(1, host, path, headers).remove(0)
    }

    pub fn get_at_once(
        &self,
        count: usize,
        host: &str,
        path: &str,
        headers: &[(&str, &str)],
    ) -> Vec<Answer> {
        let request = |_| {
            let request = ::http::Request::get(path).header("host", host);
            let request = headers
                .iter()
                .fold(request, |r, (name, value)| r.header(*name, *value));
            request.body(Full::default()).unwrap()
        };
        self.send((0..count).map(request).collect())
    }

    /// A REST call with the admin key.
    pub fn api(&self, method: &str, path: &str, body: &str) -> Answer {
        self.api_with(&[("x-api-key", &self.key())], method, path, body)
    }

    pub fn api_as(&self, key: &str, method: &str, path: &str, body: &str) -> Answer {
        self.api_with(&[("x-api-key", key)], method, path, body)
    }

    /// Runs `postern` as the holder of this key, with these space-separated arguments.
    pub fn attempt_as(&self, key: &str, line: &str) -> Finished {
        let mut command = self.command(&line.split(' ').collect::<Vec<_>>());
        command.env("POSTERN_API_KEY", key).finish()
    }

    #[track_caller]
    pub fn run_as(&self, key: &str, line: &str) -> String {
        self.attempt_as(key, line)
            .expect_code(0)
            .stdout
            .trim()
            .to_owned()
    }

    #[track_caller]
    pub fn refuses_as(&self, key: &str, line: &str, reason: &str) {
        let refused = self.attempt_as(key, line);
        assert_ne!(refused.code, Some(0), "{line}");
        super::assert_contains(&refused.stderr, reason);
    }

    pub fn api_with(
        &self,
        headers: &[(&str, &str)],
        method: &str,
        path: &str,
        body: &str,
    ) -> Answer {
        let request = ::http::Request::builder()
            .method(method)
            .uri(path)
            .header("host", ADDRESS);
        let request = headers
            .iter()
            .fold(request, |r, (name, value)| r.header(*name, *value));
        self.send(vec![request.body(body.to_owned().into()).unwrap()])
            .remove(0)
    }

    pub fn key(&self) -> String {
        let key = fs::read_to_string(self.home().join("admin.key")).unwrap();
        key.trim().to_owned()
    }

    pub fn metric(&self, series: &str) -> f64 {
        let text = self.api("GET", "/metrics", "").body;
        let value = text.lines().find_map(|line| line.strip_prefix(series));
        value
            .unwrap_or_else(|| panic!("no {series} in:\n{text}"))
            .trim()
            .parse()
            .unwrap()
    }

    pub fn wakes(&self) -> f64 {
        self.metric(r#"postern_transition_seconds_count{transition="wake"}"#)
    }

    pub fn worker_pid(&self, id: &str) -> u32 {
        let record = fs::read(self.home().join("runs").join(id).join("worker.json")).unwrap();
        let record: Value = serde_json::from_slice(&record).unwrap();
        record["process"]["pid"]
            .as_u64()
            .unwrap()
            .try_into()
            .unwrap()
    }

    pub fn descriptors(&self) -> usize {
        let folder = format!("/proc/{}/fd", self.pid());
        fs::read_dir(folder).unwrap().count()
    }

    /// The namespaces and sockets that the gateway holds, by inode.
    pub fn kernel_objects(&self) -> BTreeSet<String> {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap();
        let targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        let targets = targets.map(|target| target.to_string_lossy().into_owned());
        let kinds = ["net:", "socket:", "/dev/net/tun"];
        targets
            .filter(|target| kinds.iter().any(|kind| target.starts_with(kind)))
            .collect()
    }

    fn send(&self, requests: Vec<::http::Request<Full<bytes::Bytes>>>) -> Vec<Answer> {
        let address: SocketAddr = ADDRESS.parse().unwrap();
        self.host.run(async {
            let send = |request| tokio::spawn(http::send(address, request));
            let mut answers = Vec::new();
            for task in requests.into_iter().map(send).collect::<Vec<_>>() {
                let answer = tokio::time::timeout(REQUEST_TIMEOUT, task).await;
                answers.push(answer.unwrap().unwrap().unwrap());
            }
            answers
        })
    }
}

pub(crate) fn cache() -> PathBuf {
    std::env::var_os("POSTERN_CACHE").map_or("/var/cache/postern".into(), PathBuf::from)
}

/// Workers outlive their gateway by design, so they are ended here.
pub(super) fn kill_workers(home: &Path) {
    let runs = ["runs", "set-aside/runs"].map(|folder| fs::read_dir(home.join(folder)));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(async {
        for run in runs.into_iter().flatten().flatten().flatten() {
            if let Ok(Some(vm)) = postern_vmm_worker::Vm::adopt(&run.path()).await {
                vm.kill().await;
            }
        }
    });
}

impl Drop for Gateway<'_> {
    fn drop(&mut self) {
        if let Some(running) = self.running.take().filter(|_| std::thread::panicking()) {
            eprintln!("--- the gateway said:\n{}", running.stderr_so_far());
        }
        self.kill_workers();
    }
}
