//! One running sandbox's way out, as its owner sees it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use postern_netpolicy::{Link, Network, Rules, SavedNames};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Notify};

use crate::gate::Gate;
use crate::sandbox::{MemoryBudget, Sandbox, Tasks};
use crate::{Approver, Broker, BrokerError, relay};

const STATE_FORMAT: u32 = 1;
/// Timers do not follow the wall clock when it is stepped or the host sleeps.
const CLOCK_CHECK: Duration = Duration::from_secs(5);

/// What must outlast a freeze: the addresses handed out, and how much was uploaded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EgressState {
    version: u32,
    names: SavedNames,
    uploaded: BTreeMap<String, u64>,
}

impl Default for EgressState {
    fn default() -> EgressState {
        EgressState {
            version: STATE_FORMAT,
            names: SavedNames::default(),
            uploaded: BTreeMap::new(),
        }
    }
}

/// Dropping it ends all traffic too, but only [`Egress::close`] waits for that.
pub struct Egress {
    sandbox: Arc<Sandbox>,
    changes: Arc<Changes>,
}

#[derive(Default)]
struct Changes {
    /// Keeps the kernel and the gate on the same rules when changes overlap.
    lock: Mutex<()>,
    applied: Notify,
}

impl Broker {
    /// Gives a sandbox its network and starts relaying for it. Without an approver, what asks is refused.
    pub async fn attach(
        self: &Arc<Self>,
        id: &str,
        link: Link,
        rules: Arc<Rules>,
        saved: EgressState,
        approver: Option<Arc<dyn Approver>>,
    ) -> Result<Egress, BrokerError> {
        if saved.version != STATE_FORMAT {
            return Err(BrokerError::StateFormat(saved.version));
        }
        let gate = Gate::new(rules.clone(), self.own_listeners.clone(), saved.uploaded);
        let services = self.services.clone();
        let sandbox = Arc::new(Sandbox {
            id: id.to_owned(),
            network: Network::start(id, link, rules, saved.names, services).await?,
            gate,
            approver,
            event_streams: Default::default(),
            tokens: Default::default(),
            sessions: Default::default(),
            broker: self.clone(),
            memory_budget: MemoryBudget::default(),
            tasks: Tasks::default(),
        });
        Ok(Egress::start(sandbox))
    }
}

impl Egress {
    /// Apart from `attach`, since an `async fn` is compiled with its caller's optimisation.
    fn start(sandbox: Arc<Sandbox>) -> Egress {
        let changes = Arc::<Changes>::default();
        let tasks = &sandbox.tasks;
        tasks.spawn(relay::serve_tcp(sandbox.clone()));
        tasks.spawn(relay::serve_udp(sandbox.clone()));
        tasks.spawn(expire_rules(sandbox.clone(), changes.clone()));
        Egress { sandbox, changes }
    }

    pub fn network(&self) -> &Network {
        &self.sandbox.network
    }

    /// Replaces the rules. On return they are enforced and whatever they forbid is closed; on
    /// error the old ones still hold.
    pub async fn apply(&self, rules: Arc<Rules>) -> Result<(), BrokerError> {
        let _lock = self.changes.lock.lock().await;
        self.sandbox.network.apply(rules.clone()).await?;
        let closing = self.sandbox.gate.enforce(rules);
        self.changes.applied.notify_one();
        closing.await;
        Ok(())
    }

    /// Also valid after [`Egress::close`], when the counters are final.
    pub fn state(&self) -> EgressState {
        EgressState {
            version: STATE_FORMAT,
            names: self.sandbox.network.saved_names(),
            uploaded: self.sandbox.gate.uploads.totals(),
        }
    }

    /// When the last outbound traffic ended; `None` while a connection is open.
    pub fn idle_since(&self) -> Option<Instant> {
        self.sandbox.gate.slots.idle_since()
    }

    pub async fn close(&self) {
        self.sandbox.tasks.stop_and_wait().await;
        self.sandbox.network.close().await;
    }
}

impl Drop for Egress {
    fn drop(&mut self) {
        self.sandbox.tasks.stop();
    }
}

/// Enforces the current rules again whenever one of them passes its `until`.
async fn expire_rules(sandbox: Arc<Sandbox>, changes: Arc<Changes>) {
    loop {
        let Some(expiry) = sandbox.gate.next_expiry() else {
            changes.applied.notified().await;
            continue;
        };
        if let Ok(left) = (expiry - Utc::now()).to_std() {
            let _ = tokio::time::timeout(left.min(CLOCK_CHECK), changes.applied.notified()).await;
            continue;
        }
        let _lock = changes.lock.lock().await;
        let rules = sandbox.gate.rules();
        sandbox.gate.enforce(rules.clone()).await;
        if let Err(error) = sandbox.network.apply(rules).await {
            // The relay still judges everything that the kernel lets through.
            tracing::warn!(sandbox = sandbox.id, %error, "cannot drop expired kernel rules");
        }
    }
}
