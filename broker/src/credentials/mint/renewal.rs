//! Replaces a token that has run out.
//!
//! For a token that sandboxes share, it locks the secret's stored tokens for the whole cluster,
//! takes another node's if there is one, and else asks. A new refresh token is stored before
//! anything is used.

use std::sync::Arc;
use std::time::{Duration, Instant};

use postern_netpolicy::{CredentialKind, Destination, GrantType};
use tokio::sync::OwnedMutexGuard;
use tokio::time::sleep;

use super::cache::{Account, Minted, Token};
use super::order::{Bought, Order};
use super::record::{AccessToken, Record};
use crate::{Secret, StoredTokens};

const MAX_LIFETIME: Duration = Duration::from_secs(24 * 3600);
const RENEW_AHEAD: Duration = Duration::from_secs(60);
/// How long a failure is repeated, and the least time between two renewals that a 401 causes.
/// A guest can provoke both, and must not flood the token server that way.
const PAUSE: Duration = Duration::from_secs(2);
const SECRET_CHANGED: &str = "its secret changed meanwhile; try again";
const MAX_TOKENS_PER_ACCOUNT: usize = 64;

impl Order {
    pub async fn fill(self, mut account: OwnedMutexGuard<Account>) -> Result<Arc<Token>, String> {
        let (stored, record) = match self.lock_record(&account.fingerprint).await {
            Ok(locked) => locked,
            Err(cause) if self.is_refresh() => return Err(cause),
            // Asking twice costs no grant, so these do without the database.
            Err(_) => (None, Record::read(None, &account.fingerprint)?),
        };
        let last = account.minted.iter().find(|minted| self.is_for(minted));
        let mut minted = match self.take_stored(&record, last) {
            Some(minted) => minted,
            None => self.renew(stored.as_deref(), record).await?,
        };
        if let Some(last) = last {
            minted.succeed(last, PAUSE);
        }
        let outcome = minted.outcome.clone();
        account.minted.retain(|minted| !self.is_for(minted));
        account.minted.truncate(MAX_TOKENS_PER_ACCOUNT - 1);
        account.minted.insert(0, minted);
        outcome
    }

    fn is_refresh(&self) -> bool {
        matches!(&self.kind, CredentialKind::OAuth2(oauth)
            if matches!(oauth.grant, GrantType::RefreshToken { .. }))
    }

    async fn lock_record(
        &self,
        origin: &str,
    ) -> Result<(Option<Box<dyn StoredTokens>>, Record), String> {
        let stored = match &self.shared_as {
            Some(secret) => Some(self.broker.secrets.lock_tokens(secret).await?),
            None => None,
        };
        let record = Record::read(stored.as_ref().and_then(|it| it.content()), origin)?;
        Ok((stored, record))
    }

    /// The token of another node or an earlier start, unless it is the one that is being replaced.
    fn take_stored(&self, record: &Record, last: Option<&Minted>) -> Option<Minted> {
        let stored = record.token(&self.fingerprint())?;
        let (value, tried) = (stored.value().expose(), stored.tried());
        let last = last.and_then(|last| last.outcome.as_ref().ok());
        let is_new = last.is_none_or(|last| last.value.expose() != value);
        (is_new && self.may_dial_all(&tried))
            .then(|| self.minted(tried, Ok(Secret::of(value)), Instant::now() + stored.left()))
    }

    /// The outer error is for this request alone, and the inner one is repeated for a while.
    async fn renew(
        &self,
        stored: Option<&dyn StoredTokens>,
        mut record: Record,
    ) -> Result<Minted, String> {
        let asked_at = Instant::now();
        let is_refresh = self.is_refresh();
        // A full database must refuse now, and not once the refresh token is spent.
        if let Some(stored) = stored.filter(|_| is_refresh)
            && !stored.replace(&record.with_room()).await?
        {
            return Err(SECRET_CHANGED.into());
        }
        let presented = match record.successor() {
            _ if !is_refresh => None,
            Some(successor) => Some(Secret::of(successor.expose())),
            None => Some(self.evidence.present()?),
        };
        let mut refresh_token = presented.as_ref().map(|it| Secret::of(it.expose()));
        let bought = self.place(&mut refresh_token).await;
        let tried = std::mem::take(&mut *self.tried.lock());
        // One sandbox's closed rules must not fail another's requests.
        if let (Err(cause), []) = (&bought, &tried[..]) {
            return Err(cause.clone());
        }
        let successor =
            refresh_token.filter(|next| presented.is_some_and(|it| it.expose() != next.expose()));
        let has_rotated = successor.is_some();
        if let Some(successor) = successor {
            record.set_successor(successor);
        }
        let minted = match bought {
            Ok(Bought { value, lifetime }) => {
                let lifetime = lifetime.clamp(Duration::from_secs(1), MAX_LIFETIME);
                let until = asked_at + lifetime - RENEW_AHEAD.min(lifetime / 4);
                let lasts = until.saturating_duration_since(Instant::now());
                record.add_token(AccessToken::new(self.fingerprint(), &value, &tried, lasts));
                self.minted(tried, Ok(value), until)
            }
            Err(cause) => self.minted(tried, Err(cause), Instant::now() + PAUSE),
        };
        match stored {
            Some(stored) if has_rotated => store_successor(stored, &record).await?,
            // If this fails, another node only has to ask for itself.
            Some(stored) if is_refresh || minted.outcome.is_ok() => {
                let _ = stored.replace(&record.to_secret()).await;
            }
            _ => {}
        }
        Ok(minted)
    }

    fn minted(
        &self,
        tried: Vec<Destination>,
        outcome: Result<Secret, String>,
        until: Instant,
    ) -> Minted {
        Minted {
            asked: self.kind.clone(),
            particulars: self.evidence.particulars(),
            tried,
            outcome: outcome.map(Token::new),
            until,
            safe_until: Instant::now(),
        }
    }
}

/// Tries for as long as the database fails: this is the grant's only copy, and while the lock is
/// held nobody presents the spent token.
async fn store_successor(stored: &dyn StoredTokens, record: &Record) -> Result<(), String> {
    let content = record.to_secret();
    loop {
        match stored.replace(&content).await {
            Ok(true) => return Ok(()),
            Ok(false) => return Err(SECRET_CHANGED.into()),
            Err(_) => sleep(PAUSE).await,
        }
    }
}
