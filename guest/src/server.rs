//! Accepts the gateway's connections and routes its requests.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use http::{Method, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};

use crate::process::{self, Processes};
use crate::rpc::{self, Code, Error, Messages, Request, Response};
use crate::wake::{Init, Kernel, Settings};
use crate::{disk, log};

const MAX_CONNECTIONS: usize = 4096;
const CONNECTION_BUFFER_BYTES: usize = 64 << 10;

type ConnectionId = u64;

pub struct Config {
    /// The only peer that is served. The agent holds no token, so this is what keeps the
    /// sandbox's unprivileged processes from asking it to run commands as root.
    pub gateway: IpAddr,
    /// Where `etc` and the trust store are found.
    pub root: PathBuf,
    pub kernel: Box<dyn Kernel>,
}

pub(crate) struct Agent {
    pub config: Config,
    pub processes: Arc<Processes>,
    pub settings: Mutex<Settings>,
    /// When this changes, every connection but the one it names is closed. A dead reader would
    /// otherwise hold its command up for the minutes that TCP takes to give up.
    survivor: watch::Sender<ConnectionId>,
}

/// Serves forever, and reaps every child of this process while it does.
pub async fn serve(listener: TcpListener, config: Config) -> io::Result<Infallible> {
    process::start_reaping()?;
    let agent = Arc::new(Agent {
        config,
        processes: Arc::new(Processes::new()),
        settings: Mutex::default(),
        survivor: watch::Sender::new(0),
    });
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut id = 0;
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                // Out of memory or descriptors, which passes.
                log(format_args!("cannot accept a connection: {error}"));
                tokio::time::sleep(Duration::from_millis(200)).await;
                continue;
            }
        };
        if peer.ip() == agent.config.gateway
            && let Ok(place) = places.clone().try_acquire_owned()
        {
            id += 1;
            let agent = agent.clone();
            tokio::spawn(async move {
                serve_connection(stream, id, &agent).await;
                drop(place);
            });
        }
    }
}

async fn serve_connection(mut stream: TcpStream, id: ConnectionId, agent: &Agent) {
    let _ = stream.set_nodelay(true);
    let _ = setsockopt(&stream, sockopt::KeepAlive, &true);
    let _ = setsockopt(&stream, sockopt::TcpKeepIdle, &30);
    let _ = setsockopt(&stream, sockopt::TcpKeepInterval, &10);
    let service = service_fn(|request| async {
        let response = route(agent, id, request).await;
        Ok::<_, Infallible>(response.unwrap_or_else(Error::into_response))
    });
    let connection = http1::Builder::new()
        .max_buf_size(CONNECTION_BUFFER_BYTES)
        .serve_connection(TokioIo::new(&mut stream), service);
    let mut survivor = agent.survivor.subscribe();
    let dropped = async { while survivor.changed().await.is_ok() && *survivor.borrow() == id {} };
    tokio::select! {
        // On an error the peer went away or spoke nonsense; nobody is left to tell.
        _ = connection => return,
        () = dropped => {}
    }
    // A reset frees the unsent output at once.
    let _ = stream.set_zero_linger();
}

async fn route(agent: &Agent, id: ConnectionId, request: Request) -> Result<Response, Error> {
    let (method, path) = (request.method(), request.uri().path());
    if method == Method::GET && path == "/health" {
        return Ok(rpc::no_content());
    }
    if method == Method::POST && path == "/init" {
        let init: Init = Messages::new(request.into_body()).whole().await?;
        let drop_connections = init.drop_connections;
        let Config { root, kernel, .. } = &agent.config;
        lock(&agent.settings).apply(init, root, kernel.as_ref())?;
        if drop_connections {
            agent.survivor.send_replace(id);
        }
        return Ok(rpc::no_content());
    }
    match path {
        "/settle" if method == Method::POST => return disk::settle(request).await,
        "/unpack" if method == Method::POST => {
            return disk::unpack(&agent.config.root, request).await;
        }
        "/pack" if method == Method::POST => return disk::pack(request).await,
        _ => {}
    }
    let Some(call) = process::Call::at(path).filter(|_| method == Method::POST) else {
        let message = format!("the sandbox's agent does not serve {method} {path}");
        return Err(Error::new(Code::Unimplemented, message));
    };
    let expected = call.content_type();
    if !rpc::has_content_type(request.headers(), expected) {
        let error = Error::invalid(format!("{path} takes Content-Type: {expected}"));
        let status = StatusCode::UNSUPPORTED_MEDIA_TYPE;
        return Ok(rpc::unary(status, &json!(error)));
    }
    Ok(call.answer(agent, request).await)
}

/// A panic in one request must not take every later one with it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
