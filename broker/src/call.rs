//! The requests that the gateway makes for itself: to token URLs, Vault and image registries.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, HOST, USER_AGENT};
use http::uri::{PathAndQuery, Scheme};
use http::{Response, StatusCode, request};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use postern_netpolicy::{Destination, Host, Hostname};
use serde_json::Value;
use tokio::net::lookup_host;
use tokio::time::timeout;
use tokio_util::either::Either;
use zeroize::Zeroizing;

use crate::gate::reaches_listener;
use crate::socket::Socket;
use crate::tls::ALPN_HTTP1;
use crate::{Broker, Secret};

const DEADLINE: Duration = Duration::from_secs(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY: usize = 1 << 20;

/// Whether an address may be dialled. Not generic, so that these calls are compiled once.
pub(crate) type MayDial<'a> = &'a (dyn Fn(Destination) -> bool + Sync);

/// Who gave a URL.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum UrlSource {
    /// Its name means what it does to the host's other programs.
    Admin,
    /// Its name means what it does to a guest.
    Tenant,
}

impl Broker {
    /// The reply is null unless it is JSON. Redirects are not followed.
    pub(crate) async fn call(
        &self,
        request: request::Builder,
        body: Secret,
        source: UrlSource,
        may_dial: MayDial<'_>,
    ) -> io::Result<(StatusCode, Value)> {
        let request = request.header(ACCEPT, "application/json");
        let (status, reply) = self.call_for_bytes(request, body, source, may_dial).await?;
        Ok((
            status,
            serde_json::from_slice(reply.expose()).unwrap_or_default(),
        ))
    }

    pub(crate) async fn call_for_bytes(
        &self,
        request: request::Builder,
        body: Secret,
        source: UrlSource,
        may_dial: MayDial<'_>,
    ) -> io::Result<(StatusCode, Secret)> {
        let calling = async {
            let response = self.send(request, body, source, may_dial).await?;
            let status = response.status();
            let body = Limited::new(response.into_body(), MAX_REPLY);
            let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
            Ok((status, Secret::of(body)))
        };
        timeout(DEADLINE, calling).await?
    }

    /// Sends a request with an absolute URL, over a connection of its own.
    pub async fn fetch(
        &self,
        request: request::Builder,
        body: Secret,
        may_dial: impl Fn(Destination) -> bool + Sync,
    ) -> io::Result<Response<Incoming>> {
        self.send(request, body, UrlSource::Tenant, &may_dial).await
    }

    async fn send(
        &self,
        request: request::Builder,
        body: Secret,
        source: UrlSource,
        may_dial: MayDial<'_>,
    ) -> io::Result<Response<Incoming>> {
        let invalid = || io::Error::other("its URL or a header is not valid");
        let url = request.uri_ref().cloned().ok_or_else(invalid)?;
        let authority = url.authority().ok_or_else(invalid)?;
        let host: Host = authority.host().parse().map_err(|_| invalid())?;
        let is_plain = url.scheme() == Some(&Scheme::HTTP);
        let port = url.port_u16().unwrap_or(if is_plain { 80 } else { 443 });
        let body = Bytes::from_owner(Zeroizing::new(body.expose().to_vec()));
        let request = request
            .uri(url.path_and_query().map_or("/", PathAndQuery::as_str))
            .header(HOST, authority.as_str())
            .header(USER_AGENT, concat!("postern/", env!("CARGO_PKG_VERSION")));
        let request = request.body(Full::new(body)).map_err(|_| invalid())?;
        let calling = async {
            let socket = self.reach(&host, port, source, may_dial).await?;
            let stream = if is_plain {
                Either::Left(socket)
            } else {
                Either::Right(self.origins.connect(&host, &[ALPN_HTTP1], socket).await?)
            };
            let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
            let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
            // It ends with the response's body, and its errors reach that.
            tokio::spawn(connection);
            sender.send_request(request).await.map_err(io::Error::other)
        };
        timeout(DEADLINE, calling).await?
    }

    async fn reach(
        &self,
        host: &Host,
        port: u16,
        source: UrlSource,
        may_dial: MayDial<'_>,
    ) -> io::Result<Socket> {
        let (addresses, name) = match host {
            Host::Address(address) => (vec![*address], None),
            Host::Name(name) => (self.resolve(name, source).await?, Some(name)),
        };
        let mut failure = io::Error::other(
            "it is at an internal address, which `internal: true` in the policy can open",
        );
        for address in addresses {
            let address = self.services.host.destination(address.to_canonical());
            if reaches_listener(address, port, &self.own_listeners) {
                failure = io::Error::other("it is the gateway's own listener");
            } else if may_dial(address) {
                match timeout(CONNECT_TIMEOUT, self.connect(address, port, name)).await {
                    Ok(Ok(socket)) => return Ok(socket),
                    Ok(Err(error)) => failure = error,
                    Err(elapsed) => failure = elapsed.into(),
                }
            }
        }
        Err(failure)
    }

    async fn resolve(&self, name: &Hostname, source: UrlSource) -> io::Result<Vec<IpAddr>> {
        // A name that only `--resolver` knows is looked up there next.
        if source == UrlSource::Admin
            && let Ok(Ok(found)) = timeout(CONNECT_TIMEOUT, lookup_host((name.as_str(), 0))).await
        {
            return Ok(found.map(|address| address.ip()).collect());
        }
        let found = self.services.resolver.lookup(name).await;
        found.map_err(|_| io::Error::other("its name did not resolve"))
    }
}
