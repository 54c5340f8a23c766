//! One sandbox's user, who remembers all that was acknowledged and checks it.

use std::collections::{BTreeMap, HashSet};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::Soak;
use super::origins::{API, TOGGLED};
use crate::support::{Run, Visitor, wait_until};

const WRITES: &str = "writes";
const AUDITS: &str = "audits of all writes";
const CALLS: &str = "calls out";
const DENIALS: &str = "calls after a denial";
const POLICIES: &str = "policy changes";
const FREEZES: &str = "freezes";
const FORKS: &str = "forks of a version, audited";
pub const ACHIEVEMENTS: [&str; 7] = [WRITES, AUDITS, CALLS, DENIALS, POLICIES, FREEZES, FORKS];
const MOST_VERSIONS: usize = 3;

/// The server in a sandbox.
#[derive(Clone)]
pub struct Guest<'soak, 'world> {
    soak: &'soak Soak<'world>,
    id: String,
    visitor: Visitor,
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
        Some(Guest { soak, id, visitor })
    }

    /// Also starts the server after a boot. Whoever answers must be this sandbox, to this request.
    fn ask(&self, path: &str) -> Option<String> {
        let path = format!("{path}?{}", fastrand::u64(..));
        match self.visitor.get(&path) {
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
        None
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

    pub fn live_until(&mut self, end: Instant) {
        while Instant::now() < end {
            let scheme = if self.random.bool() { "http" } else { "https" };
            let (what, outcome) = match self.random.u32(..100) {
                0..45 => (WRITES, self.write()),
                45..55 => (AUDITS, self.guest.holds(&self.writes)),
                55..65 => (CALLS, self.call("https", API)),
                65..80 if self.is_narrow => (DENIALS, self.call(scheme, TOGGLED)),
                65..80 => (CALLS, self.call(scheme, TOGGLED)),
                80..89 => (POLICIES, self.change_policy()),
                89..94 => (FREEZES, self.freeze()),
                94..97 if self.versions.len() < MOST_VERSIONS => ("snapshots", self.snapshot()),
                _ => (FORKS, self.audit_a_version()),
            };
            outcome.inspect(|()| self.guest.soak.count(what));
            sleep(Duration::from_millis(100));
        }
    }

    /// Once the faults are over, all must be there.
    pub fn settle_up(&mut self) {
        wait_until("an audit", || self.guest.holds(&self.writes).is_some());
        while !self.versions.is_empty() {
            wait_until("a version's audit", || self.audit_a_version().is_some());
        }
    }

    fn run(&self, verb: &str, rest: &str) -> Option<String> {
        let line = format!("{verb} {} {rest}", self.id());
        self.guest.soak.attempt(line.trim())
    }

    fn write(&mut self) -> Option<()> {
        let entry = self.random.u64(..).to_string();
        self.guest.ask(&format!("/write/{entry}"))?;
        self.writes.push(entry);
        Some(())
    }

    /// Succeeds if the origin answered, or if a denial held.
    fn call(&mut self, scheme: &str, host: &str) -> Option<()> {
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
        (is_denied || reply == mark).then_some(())
    }

    fn change_policy(&mut self) -> Option<()> {
        let narrows = !std::mem::take(&mut self.is_narrow);
        let policy = if narrows { "narrow.yaml" } else { "wide.yaml" };
        self.run("policy apply", policy)?;
        self.is_narrow = narrows;
        Some(())
    }

    fn freeze(&self) -> Option<()> {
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
