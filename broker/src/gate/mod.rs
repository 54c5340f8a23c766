//! Issues passes for a sandbox's traffic, and revokes them when the rules change.
//!
//! Judging and registering a pass happen under the lock that a change of rules takes, so every
//! pass is either issued under the new rules or judged again by them.

mod bandwidth;
mod claim;
mod refusal;
mod slots;
mod uploads;

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use postern_netpolicy::{Credential, HeaderRule, Permit, Rules};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use bandwidth::Bandwidth;
pub(crate) use claim::{
    Admission, Claim, Provenance, Route, Visibility, connection_to, reaches_listener,
};
pub(crate) use refusal::{Reason, Refusal};
pub(crate) use slots::{Slot, Slots};
use uploads::Uploads;

pub(crate) struct Gate {
    state: Mutex<State>,
    /// Marked at each change of rules.
    changes: watch::Sender<()>,
    own_listeners: Vec<SocketAddr>,
    upward: Bandwidth,
    downward: Bandwidth,
    pub uploads: Uploads,
    pub slots: Slots,
}

struct State {
    rules: Arc<Rules>,
    next_expiry: Option<DateTime<Utc>>,
    passes: HashMap<u64, Arc<Registration>>,
    next_id: u64,
}

struct Registration {
    claim: Claim,
    /// From the latest judgement, so that a new `max_upload` binds open connections.
    permit: Mutex<Permit>,
    /// What went out with the traffic, if anything.
    credential: Option<Credential>,
    /// Likewise.
    headers: Option<Arc<HeaderRule>>,
    refusal: OnceLock<Refusal>,
    revoked: CancellationToken,
    released: CancellationToken,
}

/// The right to carry one connection, request or flow.
///
/// Its holder must stop when [`Pass::revoked`] completes, and drop the pass only after the
/// sockets are closed: a change of rules waits for that.
pub(crate) struct Pass {
    gate: Arc<Gate>,
    id: u64,
    registration: Arc<Registration>,
    admission: Admission,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Up,
    Down,
}

impl Gate {
    pub fn new(
        rules: Arc<Rules>,
        own_listeners: Vec<SocketAddr>,
        uploaded: BTreeMap<String, u64>,
    ) -> Arc<Gate> {
        let limits = rules.limits();
        Arc::new(Gate {
            state: Mutex::new(State {
                next_expiry: rules.next_expiry(Utc::now()),
                rules,
                passes: HashMap::new(),
                next_id: 0,
            }),
            changes: watch::Sender::new(()),
            own_listeners,
            upward: Bandwidth::new(limits.bandwidth),
            downward: Bandwidth::new(limits.bandwidth),
            uploads: Uploads::new(uploaded),
            slots: Slots::new(limits.connections),
        })
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.state.lock().rules.clone()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// The first `until` that [`Gate::enforce`] has not acted on. It may lie in the past.
    pub fn next_expiry(&self) -> Option<DateTime<Utc>> {
        self.state.lock().next_expiry
    }

    /// Answers without granting anything.
    pub fn judge(&self, claim: &Claim) -> Result<Admission, Refusal> {
        claim.judge(&self.rules(), &self.own_listeners, Utc::now())
    }

    pub fn allows_quic(&self, pass: &Pass) -> bool {
        pass.claim().allows_quic(&self.rules(), Utc::now())
    }

    pub fn admit(self: &Arc<Self>, claim: Claim) -> Result<Pass, Refusal> {
        let mut state = self.state.lock();
        let admission = claim.judge(&state.rules, &self.own_listeners, Utc::now())?;
        let registration = Arc::new(Registration {
            credential: claim.credential_under(&admission.permit).cloned(),
            headers: admission.permit.headers().cloned(),
            claim,
            permit: Mutex::new(admission.permit.clone()),
            refusal: OnceLock::new(),
            revoked: CancellationToken::new(),
            released: CancellationToken::new(),
        });
        state.next_id += 1;
        let id = state.next_id;
        state.passes.insert(id, registration.clone());
        Ok(Pass {
            gate: self.clone(),
            id,
            registration,
            admission,
        })
    }

    /// Switches to `rules` at once. The future completes when all that they forbid is closed.
    pub fn enforce(&self, rules: Arc<Rules>) -> impl Future<Output = ()> + use<> {
        let mut state = self.state.lock();
        let now = Utc::now();
        let limits = rules.limits();
        self.upward.set_rate(limits.bandwidth);
        self.downward.set_rate(limits.bandwidth);
        self.slots.set_limit(limits.connections);
        let mut closing = Vec::new();
        for pass in state.passes.values() {
            if let Err(refusal) = pass.renew(&rules, &self.own_listeners, now) {
                pass.refusal.get_or_init(|| refusal);
                pass.revoked.cancel();
                closing.push(pass.released.clone());
            }
        }
        state.next_expiry = rules.next_expiry(now);
        state.rules = rules;
        self.changes.send_replace(());
        async move {
            for released in closing {
                released.cancelled().await;
            }
        }
    }

    fn bandwidth(&self, direction: Direction) -> &Bandwidth {
        match direction {
            Direction::Up => &self.upward,
            Direction::Down => &self.downward,
        }
    }
}

impl Registration {
    fn renew(
        &self,
        rules: &Rules,
        own_listeners: &[SocketAddr],
        now: DateTime<Utc>,
    ) -> Result<(), Refusal> {
        let permit = self.claim.judge(rules, own_listeners, now)?.permit;
        let granted = self.claim.credential_under(&permit);
        let is_withdrawn = self
            .credential
            .as_ref()
            .is_some_and(|sent| granted.is_none_or(|granted| !granted.grants_the_same_as(sent)));
        if is_withdrawn || (self.headers.is_some() && self.headers.as_ref() != permit.headers()) {
            return Err(Refusal::under(&permit, Reason::CredentialWithdrawn));
        }
        *self.permit.lock() = permit;
        Ok(())
    }
}

impl Pass {
    pub fn admission(&self) -> &Admission {
        &self.admission
    }

    pub fn claim(&self) -> &Claim {
        &self.registration.claim
    }

    /// The only address that may be dialled with this pass.
    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.claim().address.ip, self.claim().port())
    }

    pub async fn revoked(&self) -> Refusal {
        self.registration.revoked.cancelled().await;
        self.registration.refusal.wait().clone()
    }

    /// The most to move in one step, so that a limited rate stays smooth.
    pub fn step(&self, direction: Direction) -> usize {
        self.gate.bandwidth(direction).step()
    }

    /// Call before moving `bytes`: charges `max_upload` and waits for bandwidth.
    pub async fn carry(&self, direction: Direction, bytes: usize) -> Result<(), Refusal> {
        if direction == Direction::Up {
            let permit = self.registration.permit.lock();
            self.gate.uploads.charge(&permit, bytes as u64)?;
        }
        self.gate.bandwidth(direction).wait_for(bytes).await;
        Ok(())
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.gate.state.lock().passes.remove(&self.id);
        self.registration.released.cancel();
    }
}
