//! The minted tokens that this node holds in memory.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use postern_netpolicy::{CredentialKind, Destination};
use tokio::sync::Mutex as AsyncMutex;

use crate::Secret;
use crate::mask::Needles;

/// The broker's are by the secret's name, since two uses of one refresh token must take turns.
/// A sandbox's own are by the credential's.
#[derive(Default)]
pub(crate) struct Tokens(Mutex<HashMap<String, Arc<AsyncMutex<Account>>>>);

pub(in crate::credentials) struct Token {
    pub value: Secret,
    /// The one before it, which is good for a little longer and must stay masked.
    predecessor: OnceLock<Secret>,
    is_rejected: AtomicBool,
}

#[derive(Default)]
pub(super) struct Account {
    /// Of the value that all this stems from. Another value starts the account afresh.
    pub fingerprint: String,
    pub minted: Vec<Minted>,
}

pub(super) struct Minted {
    pub asked: CredentialKind,
    pub particulars: Option<String>,
    /// The addresses that were asked. Each sandbox's own rules must open them.
    pub tried: Vec<Destination>,
    pub outcome: Result<Arc<Token>, String>,
    pub until: Instant,
    /// Before this, a 401 does not end the token.
    pub safe_until: Instant,
}

impl Tokens {
    pub(super) fn account(&self, secret: &str) -> Arc<AsyncMutex<Account>> {
        self.0.lock().entry(secret.to_owned()).or_default().clone()
    }
}

impl Token {
    pub fn new(value: Secret) -> Arc<Token> {
        Arc::new(Token {
            value,
            predecessor: OnceLock::new(),
            is_rejected: AtomicBool::new(false),
        })
    }

    /// Of a role's keys, only the last line went with a request.
    pub fn mask_predecessor(&self, needles: &mut Needles) {
        let lines = self
            .predecessor
            .get()
            .map(|it| it.expose().rsplit(|byte| *byte == b'\n'));
        let carried = lines.and_then(|mut lines| lines.next()).map(Secret::of);
        if let Some(carried) = carried.filter(|it| !it.is_short()) {
            needles.add(carried.expose());
        }
    }

    pub fn reject(&self) {
        self.is_rejected.store(true, Ordering::Relaxed);
    }
}

impl Minted {
    /// If `last` was rejected, this is not for the length of `pause`.
    pub fn succeed(&mut self, last: &Minted, pause: Duration) {
        if last.is_rejected() {
            self.safe_until = Instant::now() + pause;
        }
        if let (Ok(token), Ok(last)) = (&self.outcome, &last.outcome) {
            let _ = token.predecessor.set(Secret::of(last.value.expose()));
        }
    }

    fn is_rejected(&self) -> bool {
        (self.outcome.as_ref()).is_ok_and(|token| token.is_rejected.load(Ordering::Relaxed))
    }

    pub fn is_current(&self) -> bool {
        let now = Instant::now();
        now < self.until && (now < self.safe_until || !self.is_rejected())
    }
}
