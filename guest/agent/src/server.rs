//! Accepts the gateway's connections and routes its requests.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use nix::sys::socket::{setsockopt, sockopt};
use parking_lot::Mutex;
use postern_protocol::connect::Code;
use postern_protocol::machine::Init;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};

use crate::console::log;
use crate::filesystem::transfer::download::download;
use crate::filesystem::transfer::upload::upload;
use crate::filesystem::{self, Filesystem};
use crate::jobs::{self, Jobs};
use crate::process::running::Processes;
use crate::rpc::{self, Error, Messages, Request, Response};
use crate::state::{Agent, Config, ConnectionId};
use crate::tunnel::Tunnel;
use crate::{clock, disk, mounts, observe, process};

const MAX_CONNECTIONS: usize = 4096;
const CONNECTION_BUFFER_BYTES: usize = 64 << 10;

/// Serves forever, and reaps every child of this process while it does.
pub async fn serve(listener: TcpListener, config: Config) -> io::Result<Infallible> {
    process::reaper::start_reaping()?;
    let agent = Arc::new(Agent {
        jobs: Arc::new(Jobs::new(&config.root)),
        config,
        processes: Arc::new(Processes::new()),
        filesystem: Filesystem::new(),
        settings: Mutex::default(),
        mounts: Arc::default(),
        meter: Mutex::default(),
        address: listener.local_addr()?,
        survivor: watch::Sender::new(0),
    });
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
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
            && let Ok(permit) = permits.clone().try_acquire_owned()
        {
            id += 1;
            let agent = agent.clone();
            tokio::spawn(async move {
                serve_connection(stream, id, &agent).await;
                drop(permit);
            });
        }
    }
}

async fn serve_connection(mut stream: TcpStream, id: ConnectionId, agent: &Arc<Agent>) {
    let _ = stream.set_nodelay(true);
    let _ = setsockopt(&stream, sockopt::KeepAlive, &true);
    let _ = setsockopt(&stream, sockopt::TcpKeepIdle, &30);
    let _ = setsockopt(&stream, sockopt::TcpKeepInterval, &10);
    let mut survivor = agent.survivor.subscribe();
    let dropped = async { while survivor.changed().await.is_ok() && *survivor.borrow() == id {} };
    tokio::select! {
        () = serve_http(&mut stream, id, agent) => return,
        () = dropped => {}
    }
    // A reset frees the unsent output at once.
    let _ = stream.set_zero_linger();
}

async fn serve_http(stream: &mut TcpStream, id: ConnectionId, agent: &Arc<Agent>) {
    let tunnel = Tunnel::default();
    let service = service_fn(|request| async {
        let response = route(agent, id, &tunnel, request).await;
        Ok::<_, Infallible>(response.unwrap_or_else(Error::into_response))
    });
    let mut connection = http1::Builder::new()
        .max_buf_size(CONNECTION_BUFFER_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // On an error the peer went away or sent invalid HTTP, so there is nobody to answer.
    if (&mut connection).await.is_ok() {
        let http1::Parts { io, read_buf, .. } = connection.into_parts();
        let _ = tunnel.carry(agent, io.into_inner(), read_buf).await;
    }
}

async fn route(
    agent: &Agent,
    id: ConnectionId,
    tunnel: &Tunnel,
    request: Request,
) -> Result<Response, Error> {
    let (method, path) = (request.method().as_str(), request.uri().path());
    match (method, path) {
        ("GET", "/health") => Ok(rpc::no_content()),
        ("GET", "/envs") => Ok(rpc::unary(agent.settings.lock().environment())),
        ("GET", "/volumes") => Ok(rpc::unary(agent.settings.lock().volumes.mounted())),
        ("GET", "/metrics") => agent.meter.lock().read().map(rpc::unary),
        ("GET", "/ports") => Ok(rpc::unary(observe::listening_ports(agent.address).await?)),
        ("GET", _) if let Some(end) = path.strip_prefix("/tunnel/") => {
            tunnel.open(end, request.headers()).await
        }
        ("GET" | "HEAD", "/files") => Ok(download(agent, request).await),
        ("POST", "/files") => Ok(upload(agent, request).await),
        _ if path.split('/').nth(1) == Some("jobs") => jobs::routes::route(agent, request).await,
        ("POST", "/init") => init(agent, id, request).await,
        ("GET", "/clock") => Ok(clock::read()),
        ("POST", "/clock") => clock::correct(agent.config.kernel.as_ref(), request).await,
        ("POST", "/settle") => disk::flush(agent.jobs.clone(), request).await,
        ("POST", "/unpack") => disk::unpack(&agent.config.root, request).await,
        ("POST", "/mount") => mounts::attach(agent.mounts.clone(), request).await,
        ("POST", "/unmount") => mounts::detach(agent.mounts.clone()).await,
        ("POST", "/pack") => disk::pack(request).await,
        ("POST", _) if let Some(call) = process::calls::Call::at(path) => {
            Ok(match wrong_content_type(&request, call.content_type()) {
                Some(refusal) => refusal,
                None => call.answer(agent, request).await,
            })
        }
        ("POST", _) if let Some(call) = filesystem::calls::Call::at(path) => {
            match wrong_content_type(&request, call.content_type()) {
                Some(refusal) => Ok(refusal),
                None => call.answer(agent, request).await,
            }
        }
        _ => {
            let message = format!("the sandbox's agent does not serve {method} {path}");
            Err(Error::new(Code::Unimplemented, message))
        }
    }
}

async fn init(agent: &Agent, id: ConnectionId, request: Request) -> Result<Response, Error> {
    let init: Init = Messages::new(request.into_body()).whole().await?;
    let drop_connections = init.drop_connections;
    let Config { root, kernel, .. } = &agent.config;
    agent.settings.lock().apply(init, root, kernel.as_ref())?;
    if drop_connections {
        agent.survivor.send_replace(id);
    }
    Ok(rpc::no_content())
}

fn wrong_content_type(request: &Request, expected: &str) -> Option<Response> {
    (!rpc::has_content_type(request.headers(), expected)).then(|| {
        let path = request.uri().path();
        let error = Error::invalid(format!("{path} takes Content-Type: {expected}"));
        rpc::json_response(StatusCode::UNSUPPORTED_MEDIA_TYPE, &json!(error))
    })
}
