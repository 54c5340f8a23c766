//! A sandbox's tokens, as each key is given them.
//!
//! Only the gateway's own key gets the real ones. Another is lent tokens that derive from those,
//! and that the front door accepts only for as long as the key lasts.

use std::collections::HashSet;

use chrono::Utc;
use postern_proxy::Token;
use postern_sandboxes::{Error, Sandbox, Settings};

use crate::caller::ADMIN_KEY;
use crate::{Api, Caller, Reply, Scope, wire};

pub(crate) struct Tokens {
    pub traffic: Token,
    pub access: Token,
}

/// Notes the caller, if it is one that borrows, and forgets the keys that have expired.
pub(crate) fn add_borrower(settings: &mut Settings, caller: &Caller) {
    settings
        .borrowers
        .retain(|_, end| end.is_none_or(|end| Utc::now() < end));
    if caller.id != ADMIN_KEY && caller.has(Scope::Exec) {
        settings
            .borrowers
            .insert(caller.id.clone(), caller.expires_at);
    }
}

impl Api {
    /// `None` for a caller that may not run commands, since they would let it.
    pub(crate) async fn tokens(&self, caller: &Caller, sandbox: &Sandbox) -> Reply<Option<Tokens>> {
        if !caller.has(Scope::Exec) {
            return Ok(None);
        }
        let access = sandbox.access();
        if caller.id == ADMIN_KEY {
            return Ok(Some(Tokens {
                traffic: access.traffic_token,
                access: access.access_token,
            }));
        }
        if !sandbox.settings().borrowers.contains_key(&caller.id) {
            let borrower = caller.clone();
            let note = move |settings: &mut Settings| {
                add_borrower(settings, &borrower);
                Ok(())
            };
            sandbox.change(Box::new(note)).await?;
        }
        // It may have been deleted while this request was under way.
        if !self.sandboxes.host.store.has_key(&caller.id).await? {
            self.recall_tokens(&caller.id).await?;
            return Ok(None);
        }
        Ok(Some(Tokens {
            traffic: access.traffic_token.lend(&caller.id),
            access: access.access_token.lend(&caller.id),
        }))
    }

    /// Ends the tokens that this key was lent.
    pub(crate) async fn recall_tokens(&self, key: &str) -> Reply<()> {
        for sandbox in self.sandboxes.list() {
            if sandbox.settings().borrowers.contains_key(key) {
                match forget_borrowers(&sandbox, vec![key.to_owned()]).await {
                    // Its node does the same once it sees that the key is gone.
                    Err(Error::Moved) => {}
                    forgotten => forgotten?,
                }
            }
        }
        Ok(())
    }

    /// Ends those of bound keys that no longer see the sandbox, since its policy has changed.
    pub(crate) async fn recall_tokens_of_unbound(&self, sandbox: &Sandbox) -> Reply<()> {
        let borrowers = sandbox.settings().borrowers;
        let keys = self.keys().await?;
        let sees = |key: &&wire::Key| {
            key.policy
                .as_ref()
                .is_none_or(|bound| sandbox.is_bound_to(bound))
        };
        let seeing = HashSet::<&String>::from_iter(keys.iter().filter(sees).map(|key| &key.id));
        // With them go keys that are damaged, whose binding is not known.
        let unbound = Vec::from_iter(borrowers.into_keys().filter(|key| !seeing.contains(key)));
        if !unbound.is_empty() {
            forget_borrowers(sandbox, unbound).await?;
        }
        Ok(())
    }
}

async fn forget_borrowers(sandbox: &Sandbox, keys: Vec<String>) -> Result<(), Error> {
    let forget = move |settings: &mut Settings| {
        settings.borrowers.retain(|key, _| !keys.contains(key));
        Ok(())
    };
    match sandbox.change(Box::new(forget)).await {
        Err(Error::NotFound(_)) => Ok(()),
        changed => changed,
    }
}
