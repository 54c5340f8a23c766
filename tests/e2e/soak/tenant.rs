//! One sandbox's user, who remembers all that was acknowledged and checks it.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Debug;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::origins::{API, TOGGLED};
use super::{Soak, http2};
use crate::support::{Answer, Run, Visitor, wait_until};

const WRITES: &str = "writes";
const AUDITS: &str = "audits of all writes";
const CALLS: &str = "calls out";
const DENIALS: &str = "calls after a denial";
const POLICIES: &str = "policy changes";
const FREEZES: &str = "freezes";
const FORKS: &str = "forks of a version, audited";
const MULTIPLEXED: &str = "visits over HTTP/2";
pub const ACHIEVEMENTS: [&str; 8] = [
    WRITES,
    AUDITS,
    CALLS,
    DENIALS,
    POLICIES,
    FREEZES,
    FORKS,
    MULTIPLEXED,
];
const MAX_VERSIONS: usize = 3;
const STREAMS: usize = 4;

/// The server in a sandbox.
#[derive(Clone)]
pub struct Guest<'soak, 'world> {
    soak: &'soak Soak<'world>,
    id: String,
    token: String,
    visitor: Visitor,
    last_failure: Arc<Mutex<String>>,
}

pub struct Tenant<'soak, 'world> {
    guest: Guest<'soak, 'world>,
    random: Rng,
    writes: Vec<String>,
    /// Snapshots, each with the number of writes that it must hold.
    versions: BTreeMap<String, usize>,
    /// Only once a narrowing has been acknowledged, and no widening tried since.
    is_narrow: bool,
}

impl<'soak, 'world> Guest<'soak, 'world> {
    fn of(soak: &'soak Soak<'world>, id: String) -> Option<Guest<'soak, 'world>> {
        soak.ids.lock().unwrap().push(id.clone());
        let token = soak.attempt(&format!("token {id}"))?;
        let visitor = Visitor::of_port(&soak.gateway(), &id, 8000, &token);
        Some(Guest {
            soak,
            id,
            token,
            visitor,
            last_failure: Arc::default(),
        })
    }

    pub fn last_failure(&self) -> String {
        self.last_failure.lock().unwrap().clone()
    }

    fn fail<T>(&self, cause: impl Debug) -> Option<T> {
        *self.last_failure.lock().unwrap() = format!("{cause:?}");
        None
    }

    /// What the command printed, if it succeeded.
    fn finish(&self, mut command: Command) -> Option<String> {
        let finished = command.finish();
        if finished.code != Some(0) {
            return self.fail((command.get_args(), finished.stderr));
        }
        Some(finished.stdout.trim().to_owned())
    }

    fn ask(&self, path: &str) -> Option<String> {
        let path = format!("{path}?{}", fastrand::u64(..));
        self.judge(&path, self.visitor.get(&path))
    }

    /// Over HTTP/2, where each stream must get its own answer.
    pub fn multiplex(&self) -> Option<()> {
        let path = |_| format!("/echo/{}", fastrand::u64(..));
        let paths = Vec::from_iter((0..STREAMS).map(path));
        let from = self.soak.gateway().host().clone();
        let host = format!("8000-{}.localhost", self.id);
        match http2::get_all(&from, &host, &self.token, &paths) {
            Ok(answers) => std::iter::zip(&paths, answers)
                .try_for_each(|(path, answer)| self.judge(path, Ok(answer)).map(drop)),
            Err(error) => self.fail(error),
        }
    }

    /// Also starts the server after a boot. Whoever answers must be this sandbox, to this request.
    fn judge(&self, path: &str, outcome: anyhow::Result<Answer>) -> Option<String> {
        match &outcome {
            Ok(answer) if answer.status == 200 => {
                let (heading, rest) = answer.body.split_once('\n').unwrap();
                assert_eq!(heading, format!("{} {path}", self.id));
                return Some(rest.to_owned());
            }
            Ok(answer) if answer.body.contains("port is not open") => self.start_server(),
            Ok(answer) => assert!(
                [502, 503].contains(&answer.status) && !answer.body.contains("was not found"),
                "{answer:?}"
            ),
            Err(_) => {}
        }
        self.soak.count("failed requests");
        sleep(Duration::from_millis(500));
        self.fail(outcome)
    }

    fn start_server(&self) {
        let script = include_str!("../fixtures/ledger.py");
        let line = ["exec", &self.id, "-d", "--", "python3", "-c", script];
        let mut start = self.soak.gateway().command(&line);
        start.finish();
        sleep(Duration::from_secs(5));
    }

    /// Traffic that races with whatever the tenant does.
    pub fn browse(&self) {
        if self.visitor.get("/echo/0").is_ok_and(|it| it.status == 200) {
            self.ask("/echo/1").inspect(|_| self.soak.count("visits"));
            self.multiplex().inspect(|()| self.soak.count(MULTIPLEXED));
        }
        sleep(Duration::from_millis(300));
    }

    fn holds(&self, writes: &[String]) -> Option<()> {
        let ledger = self.ask("/read")?;
        let kept = HashSet::<&str>::from_iter(ledger.lines());
        for write in writes {
            assert!(kept.contains(write.as_str()), "{} lost {write}", self.id);
        }
        Some(())
    }
}

impl<'soak, 'world> Tenant<'soak, 'world> {
    pub fn move_in(soak: &'soak Soak<'world>, seed: u64) -> Tenant<'soak, 'world> {
        let flags = "--cpus 1 --memory 512M --policy wide.yaml --label soak=yes";
        let id = soak.gateway().run(&format!("create {flags}"));
        let guest = Guest::of(soak, id).unwrap();
        wait_until("the server answers", || guest.ask("/read").is_some());
        Tenant {
            guest,
            random: Rng::with_seed(seed),
            writes: Vec::new(),
            versions: BTreeMap::new(),
            is_narrow: false,
        }
    }

    pub fn id(&self) -> &str {
        &self.guest.id
    }

    pub fn guest(&self) -> Guest<'soak, 'world> {
        self.guest.clone()
    }

    /// With no faults about, each must succeed.
    pub fn try_everything(&mut self) {
        self.write().unwrap();
        self.call("https", API).unwrap();
        self.call("https", TOGGLED).unwrap();
        self.freeze().unwrap();
        self.snapshot().unwrap();
        self.settle_up();
    }

    pub fn step(&mut self) {
        let scheme = if self.random.bool() { "http" } else { "https" };
        let (what, outcome) = match self.random.u32(..100) {
            0..45 => (WRITES, self.write()),
            45..55 => (AUDITS, self.audit()),
            55..65 => (CALLS, self.call("https", API)),
            65..80 if self.is_narrow => (DENIALS, self.call(scheme, TOGGLED)),
            65..80 => (CALLS, self.call(scheme, TOGGLED)),
            80..89 => (POLICIES, self.change_policy()),
            89..94 => (FREEZES, self.freeze()),
            94..97 if self.versions.len() < MAX_VERSIONS => ("snapshots", self.snapshot()),
            _ => (FORKS, self.audit_a_version()),
        };
        outcome.inspect(|()| self.guest.soak.count(what));
        sleep(Duration::from_millis(100));
    }

    /// Once the faults are over, all must be there.
    pub fn settle_up(&mut self) {
        wait_until("an audit", || self.audit().is_some());
        while !self.versions.is_empty() {
            wait_until("a version's audit", || self.audit_a_version().is_some());
        }
    }

    pub fn audit(&self) -> Option<()> {
        self.guest.holds(&self.writes)
    }

    pub fn run(&self, verb: &str, rest: &str) -> Option<String> {
        let line = format!("{verb} {} {rest}", self.id());
        let arguments = Vec::from_iter(line.split_whitespace());
        let command = self.guest.soak.gateway().command(&arguments);
        self.guest.finish(command)
    }

    pub fn write(&mut self) -> Option<()> {
        let entry = self.random.u64(..).to_string();
        self.guest.ask(&format!("/write/{entry}"))?;
        self.writes.push(entry);
        Some(())
    }

    /// Succeeds if the origin answered, or if a denial held.
    pub fn call(&mut self, scheme: &str, host: &str) -> Option<()> {
        let mark = format!("/{}-{}", self.guest.id, self.random.u64(..));
        let is_denied = self.is_narrow && host == TOGGLED;
        if is_denied {
            let denied = &self.guest.soak.origins.denied;
            denied.lock().unwrap().insert(mark.clone());
        }
        let reply = self.guest.ask(&format!("/fetch/{scheme}/{host}{mark}"))?;
        assert!(
            reply == "failed" || (reply == mark && !is_denied),
            "{reply}"
        );
        if reply != mark && !is_denied {
            return self.guest.fail(format!("the call to {host}{mark}"));
        }
        Some(())
    }

    /// Over HTTP/2, which the guest's Python does not speak.
    pub fn call_from_guard(&mut self) -> Option<()> {
        let mark = format!("/{}", self.random.u64(..));
        let curl = format!("curl -fsSm 30 --http2 -w ' %{{http_version}}' https://{API}{mark}");
        let command = self.guest.soak.gateway().guard("--policy wide.yaml", &curl);
        assert_eq!(self.guest.finish(command)?, format!("{mark} 2"));
        Some(())
    }

    fn change_policy(&mut self) -> Option<()> {
        let narrows = !std::mem::take(&mut self.is_narrow);
        let policy = if narrows { "narrow.yaml" } else { "wide.yaml" };
        self.run("policy apply", policy)?;
        self.is_narrow = narrows;
        Some(())
    }

    pub fn freeze(&self) -> Option<()> {
        self.run("freeze", "").map(drop)
    }

    fn snapshot(&mut self) -> Option<()> {
        let version = self.run("snapshot", "")?;
        self.versions.insert(version, self.writes.len());
        Some(())
    }

    fn audit_a_version(&mut self) -> Option<()> {
        let (soak, listed) = (self.guest.soak, self.run("versions", "--json")?);
        for version in self.versions.keys() {
            assert!(listed.contains(version), "{version} is lost:\n{listed}");
        }
        let (version, &writes) = self.versions.first_key_value()?;
        // By label, so that a fork whose acknowledgement was lost goes too.
        let label = format!("--label fork={}", self.id());
        let fork = self.run("fork", &format!("--version {version} {label}"));
        let audited = fork
            .and_then(|id| Guest::of(soak, id))
            .and_then(|fork| (0..3).find_map(|_| fork.holds(&self.writes[..writes])));
        soak.attempt(&format!("kill {label}"));
        audited?;
        let (version, _) = self.versions.pop_first()?;
        let api = Visitor::of_api(&soak.gateway());
        let _ = api.send(
            "DELETE",
            &format!("/sandboxes/{}/versions/{version}", self.id()),
            b"",
        );
        Some(())
    }
}
