//! A world, a broker in its host, and one sandbox joined by veth.

use std::collections::HashMap;
use std::io::{Read, Seek};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use postern_broker::{
    Authority, Broker, BrokerConfig, Egress, EgressState, Secret, SecretError, Secrets,
    StoredSecret, StoredTokens,
};
use postern_harness::{Namespace, Process, TIMEOUT, World, wait_until_blocking, within_deadline};
use postern_netpolicy::{
    DecisionLog, GATEWAY_V4, HostAddresses, Hostname, Link, LogConfig, LogQuery, Policy, Record,
    Resolver, Rules, Services,
};
use serde_json::Value;
use tokio::runtime::Runtime;

pub const KEY: &str = "k-7f3a9c";
/// Where the broker is told that the gateway listens, on every address.
pub const GATEWAY_PORT: u16 = 7070;

pub struct Fixture {
    pub egress: Egress,
    pub guest: Namespace,
    pub secrets: Arc<Vault>,
    pub broker: Arc<Broker>,
    log: Arc<DecisionLog>,
    runtime: Runtime,
    pub world: World,
}

impl Drop for Fixture {
    /// A record that came later would make the world's folder again.
    fn drop(&mut self) {
        let _ = self.block_on(self.egress.close());
        let _ = self.block_on(self.log.flush());
    }
}

/// The one secret, `token`, by the host that it is set for.
#[derive(Default)]
pub struct Vault(pub Mutex<HashMap<String, String>>);

impl Secrets for Vault {
    fn get(&self, name: &str, host: &Hostname) -> Result<StoredSecret, SecretError> {
        let values = self.0.lock();
        if name != "token" || values.is_empty() {
            return Err(SecretError::Missing);
        }
        let value = values.get(host.as_str()).ok_or(SecretError::NotForHost)?;
        Ok(StoredSecret {
            source: Arc::default(),
            sealed: Secret::new(value.clone().into_bytes().into()),
        })
    }

    fn lock_tokens<'a>(
        &'a self,
        _: &'a str,
    ) -> BoxFuture<'a, Result<Box<dyn StoredTokens>, String>> {
        Box::pin(async { Err("there is no database".into()) })
    }
}

fn rules(policy: &str) -> Result<Arc<Rules>> {
    let policy = Policy::parse("policy.yaml", policy.as_bytes())?;
    Ok(Arc::new(policy.into()))
}

/// A policy with these `allow` entries and the credential `api`.
pub fn allowing(entries: &str) -> String {
    format!("allow: [{entries}]\ncredentials: {{api: {{secret: token, as: bearer}}}}")
}

impl Fixture {
    pub fn start(policy: &str) -> Result<Fixture> {
        Fixture::start_with(policy, |_| {})
    }

    pub fn start_with(policy: &str, adjust: impl FnOnce(&mut BrokerConfig)) -> Result<Fixture> {
        let world = World::start()?;
        let secrets = Arc::<Vault>::default();
        (secrets.0.lock()).insert("api.example.test".into(), KEY.into());
        // Threads inherit the namespace of the one that starts them.
        let runtime = world.host().enter(Runtime::new)?;
        let starting = async {
            let registry = prometheus::Registry::new();
            let log = DecisionLog::open(&world.dir().join("log"), LogConfig::default(), &registry)?;
            let mut config = BrokerConfig {
                authority: Authority::open(&world.dir().join("authority"))?,
                upstream_ca: vec![world.ca().file().into()],
                upstream_proxy: None,
                secrets: secrets.clone(),
                issuer: Arc::new(()),
                services: Services {
                    resolver: Resolver::new(&[world.dns().address()])?,
                    log: log.clone(),
                    host: Arc::new(HostAddresses::new()?),
                    spares: Default::default(),
                    peers: Default::default(),
                },
                own_listeners: vec![([0; 4], GATEWAY_PORT).into()],
                approval_wait: std::time::Duration::from_secs(90),
            };
            adjust(&mut config);
            let broker = Broker::new(config)?;
            let fresh = EgressState::default();
            let egress = broker.attach("sb", Link::Veth, rules(policy)?, fresh, None);
            let egress = egress.await?;
            anyhow::Ok((log, broker, egress))
        };
        let (log, broker, egress) = world.host().enter(|| runtime.block_on(starting))?;
        std::fs::write(world.dir().join("trusted.pem"), broker.trusted_pem())?;
        Ok(Fixture {
            guest: guest_of(&egress)?,
            egress,
            secrets,
            broker,
            log,
            runtime,
            world,
        })
    }

    pub fn block_on<F: Future>(&self, future: F) -> Result<F::Output> {
        let bounded = within_deadline("the test's next step", future);
        self.world.host().enter(|| self.runtime.block_on(bounded))
    }

    pub fn apply(&self, policy: &str) -> Result<()> {
        Ok(self.block_on(self.egress.apply(rules(policy)?))??)
    }

    /// Stops the sandbox and starts it again from its stored state, as a freeze and a wake do.
    pub fn restart(&mut self, policy: &str) -> Result<()> {
        self.block_on(self.egress.close())?;
        let saved = serde_json::from_str(&serde_json::to_string(&self.egress.state())?)?;
        let attaching = self
            .broker
            .attach("sb", Link::Veth, rules(policy)?, saved, None);
        self.egress = self.block_on(attaching)??;
        self.guest = guest_of(&self.egress)?;
        Ok(())
    }

    pub fn trusted_file(&self) -> PathBuf {
        self.world.dir().join("trusted.pem")
    }

    /// Runs a shell script in the sandbox and returns all that it printed, whether or not it failed.
    pub fn attempt(&self, script: &str) -> Result<(bool, String)> {
        let mut command = self.guest.command("sh");
        command.args(["-c", script]).current_dir(self.world.dir());
        command.env("CURL_CA_BUNDLE", self.trusted_file());
        command.env("SSL_CERT_FILE", self.trusted_file());
        self.world.use_dns_server(&mut command, GATEWAY_V4.into())?;
        finish(&mut command)
    }

    pub fn run(&self, script: &str) -> Result<String> {
        let (succeeded, output) = self.attempt(script)?;
        ensure!(succeeded, "`{script}` failed: {output}");
        Ok(output)
    }

    pub fn fails(&self, script: &str) -> Result<String> {
        let (succeeded, output) = self.attempt(script)?;
        ensure!(!succeeded, "`{script}` succeeded: {output}");
        Ok(output)
    }

    /// The status and body that curl gets with these arguments.
    pub fn curl(&self, arguments: &str) -> Result<(u16, String)> {
        let output = self.run(&format!("curl -sS -w '%{{http_code}}' {arguments}"))?;
        let (body, status) = output.split_at(output.len() - 3);
        Ok((status.parse()?, body.to_owned()))
    }

    pub fn status(&self, arguments: &str) -> Result<u16> {
        Ok(self.curl(arguments)?.0)
    }

    /// The gateway's explanation, which must come with `status`.
    pub fn refusal(&self, status: u16, arguments: &str) -> Result<Value> {
        let (given, body) = self.curl(arguments)?;
        ensure!(given == status, "`curl {arguments}` got {given}: {body}");
        Ok(serde_json::from_str(&body)?)
    }

    /// Looks `host` up as the guest, unless it is an address.
    pub fn resolve(&self, host: &str) -> Result<IpAddr> {
        if let Ok(address) = host.parse() {
            return Ok(address);
        }
        let found = self.run(&format!("getent ahostsv4 {host}"))?;
        Ok(found.split(' ').next().context("no address")?.parse()?)
    }

    pub fn connect(&self, host: &str, port: u16) -> Result<TcpStream> {
        let address = SocketAddr::new(self.resolve(host)?, port);
        let connecting = || TcpStream::connect_timeout(&address, TIMEOUT);
        let stream = self.guest.enter(connecting)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    pub fn udp(&self, host: &str, port: u16) -> Result<UdpSocket> {
        let address = self.resolve(host)?;
        let any = if address.is_ipv4() { "0.0.0.0" } else { "::" };
        let socket = self.guest.enter(|| UdpSocket::bind((any, 0)))?;
        socket.connect((address, port))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(socket)
    }

    pub fn records(&self) -> Result<Vec<Record>> {
        Ok(self.block_on(self.log.query(&LogQuery::default()))??)
    }

    /// Waits for a record of `target` whose outcome contains `outcome`.
    pub fn record(&self, target: &str, outcome: &str) -> Result<Record> {
        let is_wanted = |record: &Record| {
            record.target == target
                && (record.outcome.as_ref()).is_some_and(|o| o.contains(outcome))
        };
        let find = || self.records().ok()?.into_iter().find(is_wanted);
        wait_until_blocking("a record", || find().is_some())
            .with_context(|| format!("no {target:?} {outcome:?} in {:#?}", self.records()))?;
        find().context("the record is gone")
    }
}

fn guest_of(egress: &Egress) -> Result<Namespace> {
    let namespace = egress.network().guest_namespace().context("no veth")?;
    Ok(Namespace::from_fd(namespace)?)
}

/// Whether `command` succeeded, and what it printed.
fn finish(command: &mut Command) -> Result<(bool, String)> {
    let mut file = tempfile::tempfile()?;
    command.stdin(Stdio::null());
    command.stdout(file.try_clone()?).stderr(file.try_clone()?);
    let mut process = Process::spawn(command)?;
    wait_until_blocking("a command", || !matches!(process.try_wait(), Ok(None)))?;
    let mut output = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut output)?;
    let output = String::from_utf8_lossy(&output).into_owned();
    Ok((process.wait()?.success(), output))
}
