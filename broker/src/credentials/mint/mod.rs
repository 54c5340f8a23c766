//! Short-lived tokens: minted outside the sandbox, and once however many requests wait.
//!
//! Each kind's file only says how to ask. `renewal` decides when, and shares the answer.

mod aws_role;
mod cache;
mod gcp;
mod github;
mod oauth;
mod order;
mod record;
mod renewal;

use std::sync::Arc;
use std::time::Duration;

use postern_netpolicy::{Credential, CredentialKind, Hostname, Proof, Workload};
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;

use super::lookup::{secret_for, unavailable};
use crate::gate::Reason;
use crate::identity::Claims;
use crate::sandbox::Sandbox;
pub(super) use aws_role::session_keys;
pub(super) use cache::Token;
pub(crate) use cache::Tokens;
use cache::{Account, Minted};

pub(super) use github::takes_basic;
use order::{Evidence, Order};

/// For another node's renewal and then our own. The renewal itself goes on.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const SLOW: &str = "its renewal is not finished; try again";

/// `None` if the credential's secret is used as it is. Otherwise that must be set for both hosts:
/// it goes to the one, and what it buys to the other.
pub(super) async fn token(
    sandbox: &Sandbox,
    credential: &Credential,
    host: &Hostname,
) -> Result<Option<Arc<Token>>, Reason> {
    let (broker, kind) = (&sandbox.broker, &credential.kind);
    let server = kind.token_url().map(|url| &url.host);
    let no_token = |cause: String| {
        let server = server.map_or("the gateway", Hostname::as_str);
        Reason::Token(format!(
            "{server} gave no token for {}: {cause}",
            credential.name
        ))
    };
    let (name, server) = match (&credential.proof, server) {
        (Proof::Secret(name), Some(server)) => (name, server),
        (Proof::Secret(_), None) => return Ok(None),
        (Proof::Identity { audience }, _) => {
            let workload = sandbox.gate.rules().workload().cloned();
            let minting = of_identity(sandbox, &credential.name, kind, audience, workload);
            return Box::pin(minting).await.map(Some).map_err(no_token);
        }
    };
    let is_for_host =
        || (broker.secrets.get(name, host)).map_err(|error| unavailable(name, host, error));
    is_for_host()?;
    // A role's session is named after the sandbox, so no other may use it.
    let is_shared = !matches!(kind, CredentialKind::Aws(_));
    let account = match is_shared {
        true => lock(&broker.tokens, name).await,
        false => lock(&sandbox.tokens, &credential.name).await,
    };
    let account = account.map_err(no_token)?;
    is_for_host()?;
    let secret = secret_for(broker, name, server).await?;
    let second = match kind.second_secret() {
        Some(name) => Some(secret_for(broker, name, server).await?),
        None => None,
    };
    let mut order = Order::new(sandbox, kind, Evidence::Secret { secret, second });
    order.shared_as = is_shared.then(|| name.clone());
    Box::pin(serve(order, account))
        .await
        .map(Some)
        .map_err(no_token)
}

/// For a header rule. Whoever set that chose the audience and the host, and not the policy's
/// author, so the token does not name the policy.
pub(super) async fn header_token(sandbox: &Sandbox, audience: &str) -> Result<Arc<Token>, Reason> {
    let workload = sandbox.gate.rules().workload().map(|workload| Workload {
        owner: workload.owner.clone(),
        ..Workload::default()
    });
    let minting = of_identity(sandbox, "", &CredentialKind::Bearer, audience, workload);
    let no_token = |cause| Reason::Token(format!("the gateway gave no identity token: {cause}"));
    Box::pin(minting).await.map_err(no_token)
}

async fn of_identity(
    sandbox: &Sandbox,
    account: &str,
    kind: &CredentialKind,
    audience: &str,
    workload: Option<Workload>,
) -> Result<Arc<Token>, String> {
    let issuer = &sandbox.broker.issuer;
    let account = lock(&sandbox.tokens, account).await?;
    let claims = Claims {
        issuer: issuer.url().into(),
        audience: audience.into(),
        sandbox: sandbox.id.clone(),
        workload: workload.ok_or("this sandbox has no identity")?,
    };
    let key = issuer.signing_key().await?;
    serve(
        Order::new(sandbox, kind, Evidence::Identity { key, claims }),
        account,
    )
    .await
}

async fn lock(tokens: &Tokens, name: &str) -> Result<OwnedMutexGuard<Account>, String> {
    let locking = timeout(WAIT_TIMEOUT, tokens.account(name).lock_owned());
    locking.await.map_err(|_| SLOW.into())
}

async fn serve(order: Order, mut account: OwnedMutexGuard<Account>) -> Result<Arc<Token>, String> {
    let fingerprint = order.evidence.fingerprint();
    if account.fingerprint != fingerprint {
        *account = Account {
            fingerprint,
            ..Account::default()
        };
    }
    let known = account.minted.iter().find(|minted| order.is_for(minted));
    let may_use = |minted: &&Minted| minted.is_current() && order.may_dial_all(&minted.tried);
    if let Some(minted) = known.filter(may_use) {
        return minted.outcome.clone();
    }
    // In a task of its own: a client that hangs up must not lose the new refresh token.
    let filled = timeout(WAIT_TIMEOUT, tokio::spawn(order.fill(account))).await;
    (filled.map_err(|_| SLOW)?).unwrap_or_else(|error| Err(error.to_string()))
}
