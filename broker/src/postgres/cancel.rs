//! Cancel requests, which come on a connection of their own and need no login.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::startup::CANCEL;
use super::{login, packet};
use crate::dial::{Failure, dial};
use crate::gate::{Claim, Route};
use crate::sandbox::Sandbox;

/// A sandbox's open sessions by their keys, so that it can cancel only its own queries.
#[derive(Default)]
pub(crate) struct Sessions(Mutex<HashMap<Vec<u8>, Claim>>);

impl Sessions {
    /// Until the result is dropped.
    pub(super) fn list(&self, key: Option<Vec<u8>>, claim: &Claim) -> Option<impl Drop> {
        let key = key?;
        self.0.lock().insert(key.clone(), claim.clone());
        Some(scopeguard::guard(key, |key| {
            drop(self.0.lock().remove(&key))
        }))
    }
}

/// Goes to the very address that has the session. An unknown key gets no answer, as from a server.
pub(super) async fn forward(sandbox: &Sandbox, key: &[u8]) -> Result<(), Failure> {
    let claim = sandbox.sessions.0.lock().get(key).cloned();
    let Some((host, claim)) = claim.and_then(|claim| Some((claim.target.name()?.clone(), claim)))
    else {
        return Ok(());
    };
    let (pass, origin) = dial(sandbox, &claim, &Route::Address, false).await?;
    let cancelling = async {
        let mut origin = login::secure(&sandbox.broker, &host, origin).await?;
        origin
            .write_all(&packet(&[&CANCEL.to_be_bytes()[..], key].concat()))
            .await?;
        origin.flush().await?;
        // A client takes the hang-up to mean that the server has acted.
        let _ = origin.read_u8().await;
        Ok(())
    };
    tokio::select! {
        refusal = pass.revoked() => Err(refusal.into()),
        cancelled = cancelling => cancelled,
    }
}
