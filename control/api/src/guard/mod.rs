//! The local sockets on which `postern guard` asks for its command's network. One lies
//! in the gateway's home. A gateway that runs as root has a second one for other users, who need a
//! key.
//!
//! The client sends one [`message`], a [`Request`], and the gateway one, an [`Answer`]. Another user
//! could enter no namespace of the gateway's, so their request carries their own. A yes carries
//! two descriptors: the command's namespace and the sandbox's record.
//!
//! The sandbox lasts until the client closes its side. Before that it may send a byte, to which the
//! gateway answers [`UNUSED`] if the log has nothing of the sandbox. The gateway closes its own side
//! once the sandbox is gone, and empties the record first unless a later gateway is to resume it.

pub mod message;
mod peer;

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use postern_common::Error;
use postern_netpolicy::Namespace;
use postern_sandboxes::{Guarded, Settings};
use postern_tenants::Key;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::audit::Detail;
use crate::error::parse_secret_body;
use crate::wire::{Action, CreateSandbox};
use crate::{Api, ApiError, Caller, Reply, Scope};
use peer::Peer;

pub const UNUSED: u8 = 1;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// On each socket. Any user can connect, and a request may be as large as a policy.
const MAX_UNADMITTED: usize = 16;
/// Guarded commands have no VM, so an owner's caps do not bound them.
const MAX_COMMANDS_OF_OWNER: usize = 256;

#[derive(Serialize, Deserialize)]
pub struct Request {
    /// The API key to act as. Without one, the gateway's own user acts as its admin.
    pub key: Option<String>,
    /// `None` resumes the sandbox whose record is the message's second descriptor.
    pub sandbox: Option<Box<CreateSandbox>>,
}

pub type Answer = Result<Started, String>;

#[derive(Serialize, Deserialize)]
pub struct Started {
    pub id: String,
    pub env: BTreeMap<String, String>,
    pub trusted_pem: String,
}

pub async fn serve(api: Arc<Api>, listener: UnixListener) {
    let unadmitted = Arc::new(Semaphore::new(MAX_UNADMITTED));
    while let Ok(turn) = unadmitted.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(attend(api.clone(), stream, turn))),
            Err(error) => {
                tracing::warn!("cannot accept a guard: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn attend(api: Arc<Api>, mut stream: UnixStream, turn: OwnedSemaphorePermit) {
    let admitted = admit(&api, &mut stream).await;
    drop(turn);
    let guarded = match admitted {
        Ok(guarded) => guarded,
        Err(error) => {
            let refusal = Answer::Err(error.message);
            let refusing = message::send(&mut stream, &[], &refusal);
            return drop(tokio::time::timeout(REQUEST_TIMEOUT, refusing).await);
        }
    };
    let started = Answer::Ok(Started {
        id: guarded.sandbox.id.to_string(),
        env: guarded.env,
        trusted_pem: guarded.trusted_pem,
    });
    let serving = async {
        let descriptors = [guarded.namespace.as_fd(), guarded.record.as_fd()];
        message::send(&mut stream, &descriptors, &started).await?;
        drop((guarded.namespace, guarded.record, started));
        stream.read_u8().await?;
        let is_used = api.log.has_records(&guarded.sandbox.id);
        stream
            .write_u8(if is_used { !UNUSED } else { UNUSED })
            .await?;
        stream.read_u8().await
    };
    tokio::select! {
        _ = serving => {}
        () = guarded.sandbox.gone() => {}
    }
    let _ = guarded.sandbox.kill().await;
}

async fn admit(api: &Api, stream: &mut UnixStream) -> Reply<Guarded> {
    let invalid = |error: std::io::Error| ApiError::invalid(error.to_string());
    let peer = Peer::of(stream).map_err(invalid)?;
    let received = tokio::time::timeout(REQUEST_TIMEOUT, message::receive(stream)).await;
    let received = received.map_err(|_| ApiError::invalid("the request did not arrive in time"))?;
    let received = received.map_err(invalid)?;
    let shape = "a request of this release's `postern guard`";
    let request: Request = parse_secret_body(&received.line, shape)?;
    let mut descriptors = received.descriptors.into_iter();
    let mut descriptor = || {
        let missing = || ApiError::invalid(format!("that is not {shape}"));
        descriptors.next().ok_or_else(missing)
    };
    // The gateway's own user keeps a command that was started with a key since deleted.
    let is_trusted = peer == Peer::Own && (request.key.is_none() || request.sandbox.is_none());
    let caller = match request.key {
        _ if is_trusted => Caller(Key::admin().into()),
        Some(key) => api.identify_key(key.as_bytes()).await?,
        None => {
            return Err(ApiError::forbidden(
                "`guard` needs a key; set POSTERN_API_KEY",
            ));
        }
    };
    // It makes a sandbox and runs a command there, so it needs what `create` and `exec` do.
    caller.require_unlimited()?;
    caller.require(Scope::Create, "`guard`")?;
    caller.require(Scope::Exec, "`guard`")?;
    if let Some(sandbox) = request.sandbox.as_ref().filter(|_| peer == Peer::Own) {
        return start(api, &caller, sandbox, None).await;
    }
    let namespace = peer.namespace(descriptor()?).map_err(invalid)?;
    if peer != Peer::Own {
        check_count(api, &caller.owner)?;
    }
    if let Some(sandbox) = request.sandbox {
        return start(api, &caller, &sandbox, Some(namespace)).await;
    }
    let owner = (!is_trusted).then_some(caller.owner.as_str());
    let resuming = api.sandboxes.resume_guard(namespace, descriptor()?, owner);
    Ok(resuming.await?)
}

async fn start(
    api: &Api,
    caller: &Caller,
    request: &CreateSandbox,
    namespace: Option<Namespace>,
) -> Reply<Guarded> {
    let settings = Settings {
        owner: caller.owner.clone(),
        ..api.plain_settings()
    };
    let starting = async {
        let new = api.new_sandbox(caller, request, settings).await?;
        let _reservation = api.reserve_documents(&new, 1).await?;
        Reply::Ok(api.sandboxes.guard(new, namespace).await?)
    };
    let started = starting.await;
    let status = started
        .as_ref()
        .map_or_else(|error| error.status, |_| StatusCode::CREATED);
    let sandbox = started.as_ref().ok().map(|it| &*it.sandbox);
    let action = Action::of(caller, "guard", status);
    api.audit.record_use(
        action
            .about(sandbox)
            .with(sandbox.map(Detail::of_new).as_ref()),
    );
    started
}

fn check_count(api: &Api, owner: &str) -> Result<(), Error> {
    let own = api.sandboxes.list().into_iter();
    let commands = own.filter(|it| it.owner == owner && it.settings().vm.is_none());
    if commands.count() < MAX_COMMANDS_OF_OWNER {
        return Ok(());
    }
    Err(Error::CapReached(format!(
        "{owner} has {MAX_COMMANDS_OF_OWNER} guarded commands already; end some"
    )))
}
