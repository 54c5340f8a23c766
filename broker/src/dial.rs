//! Opens upstream connections, each to an address that holds a pass.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use postern_netpolicy::{Destination, Hostname, ResolveError, is_stand_in};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::gate::{Claim, Pass, Provenance, Refusal, Route};
use crate::sandbox::Sandbox;
use crate::socket::Socket;
use crate::{Broker, UpstreamProxy};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long one address has before the next is tried beside it (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);
/// A peer may have to wake first, or find a new node.
const PEER_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_ADDRESSES: usize = 8;

/// Why traffic did not go through, or stopped.
pub(crate) enum Failure {
    Refused(Refusal),
    Broken(io::Error),
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Failure {
        Failure::Refused(refusal)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Failure {
        Failure::Broken(error)
    }
}

impl From<hyper::Error> for Failure {
    fn from(error: hyper::Error) -> Failure {
        Failure::Broken(io::Error::other(error))
    }
}

/// Connects to the first admitted address on `route` that answers.
pub(crate) async fn dial(
    sandbox: &Sandbox,
    claim: &Claim,
    route: &Route,
    is_plain_http: bool,
) -> Result<(Pass, Socket), Failure> {
    let mut waiting = candidates(sandbox, claim, route).await?.into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut failure = Failure::Broken(io::ErrorKind::HostUnreachable.into());
    loop {
        if let Some(claim) = waiting.next() {
            attempts.push(attempt(sandbox, claim, is_plain_http));
        }
        tokio::select! {
            biased;
            finished = attempts.next() => match finished {
                Some(Ok(connected)) => return Ok(connected),
                Some(Err(error)) => failure = error,
                None => return Err(failure),
            },
            () = sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
}

/// The admitted addresses on `route`, best first. Never empty.
pub(crate) async fn candidates(
    sandbox: &Sandbox,
    claim: &Claim,
    route: &Route,
) -> Result<Vec<Claim>, Failure> {
    let followed = || Claim {
        address: sandbox.destination(claim.address.ip),
        provenance: Provenance::Followed,
        ..claim.clone()
    };
    let look_up = async |name: &Hostname| match name.peer() {
        Some(_) if is_stand_in(claim.address.ip) => Ok(vec![claim.address.ip]),
        Some(_) => Err(ResolveError::NotFound),
        None => sandbox.broker.services.resolver.lookup(name).await,
    };
    let claims = match route {
        Route::Address => vec![followed()],
        Route::Name(name) => {
            let found = look_up(name).await.map_err(io::Error::other)?;
            let resolved = |address| resolved_claim(sandbox, claim, name, address);
            let ordered = order(found, claim.address.ip);
            ordered.into_iter().map(resolved).collect()
        }
        Route::AddressThenName(name) => {
            let found = look_up(name).await.unwrap_or_default();
            let others = order(found, claim.address.ip).into_iter();
            let others = others.filter(|address| *address != claim.address.ip);
            let others = others.map(|address| resolved_claim(sandbox, claim, name, address));
            [followed()].into_iter().chain(others).collect()
        }
    };
    let mut admitted = Vec::new();
    let mut first_refusal = None;
    for claim in claims {
        match sandbox.gate.judge(&claim) {
            Ok(_) => admitted.push(claim),
            Err(refusal) => first_refusal = first_refusal.or(Some(refusal)),
        }
    }
    admitted.truncate(MAX_ADDRESSES);
    match first_refusal {
        Some(refusal) if admitted.is_empty() => Err(refusal.into()),
        _ => Ok(admitted),
    }
}

fn resolved_claim(sandbox: &Sandbox, claim: &Claim, name: &Hostname, address: IpAddr) -> Claim {
    let mut neighbours = sandbox.network.names_for(address);
    neighbours.retain(|neighbour| neighbour != name);
    neighbours.insert(0, name.clone());
    Claim {
        address: sandbox.destination(address),
        provenance: Provenance::Resolved,
        neighbours: neighbours.into(),
        ..claim.clone()
    }
}

/// Starts with the guest's choice if the name really has it, then alternates families.
fn order(mut addresses: Vec<IpAddr>, dialled: IpAddr) -> Vec<IpAddr> {
    addresses.sort_by_key(|&address| address != dialled);
    let mut seen = [0, 0];
    let mut ranked: Vec<_> = (addresses.into_iter())
        .map(|address| {
            let family = usize::from(address.is_ipv4() != dialled.is_ipv4());
            seen[family] += 1;
            ((seen[family], family), address)
        })
        .collect();
    ranked.sort();
    ranked.into_iter().map(|(_, address)| address).collect()
}

async fn attempt(
    sandbox: &Sandbox,
    claim: Claim,
    is_plain_http: bool,
) -> Result<(Pass, Socket), Failure> {
    let pass = sandbox.gate.admit(claim)?;
    let (broker, claim) = (&sandbox.broker, pass.claim());
    let time_limit = claim.peer().map_or(CONNECT_TIMEOUT, |_| PEER_TIMEOUT);
    let connecting = async {
        if let Some(peer) = claim.peer() {
            let peers = broker
                .services
                .peers
                .get()
                .ok_or(io::ErrorKind::NotConnected)?;
            return peers
                .connect(&sandbox.id, peer, claim.port())
                .await
                .map(Socket::of_peer);
        }
        match broker.forwarder_for(claim).filter(|_| is_plain_http) {
            Some(proxy) => proxy.open().await,
            None => {
                let name = claim.dialled_name();
                broker.connect(claim.address, claim.port(), name).await
            }
        }
    };
    let socket = tokio::select! {
        biased;
        refusal = pass.revoked() => return Err(refusal.into()),
        connected = timeout(time_limit, connecting) => connected.map_err(io::Error::from)??,
    };
    Ok((pass, socket))
}

impl Broker {
    /// `name` is one that resolves to `address`.
    pub(crate) async fn connect(
        &self,
        address: Destination,
        port: u16,
        name: Option<&Hostname>,
    ) -> io::Result<Socket> {
        let peer = SocketAddr::new(address.ip, port);
        match self.proxy_for(address) {
            Some(proxy) => proxy.connect(peer, name).await,
            None => TcpStream::connect(peer).await.map(Socket::new),
        }
    }

    /// The proxy that takes this claim's plain HTTP request by request. A URL cannot pin its name
    /// to an address, so such a claim needs a tunnel.
    pub(crate) fn forwarder_for(&self, claim: &Claim) -> Option<&UpstreamProxy> {
        let fits_a_url = claim.target.name().is_none() || claim.dialled_name().is_some();
        self.proxy_for(claim.address)
            .filter(|_| fits_a_url && claim.peer().is_none())
    }

    /// Through a proxy, an internal address would mean some other machine than was judged.
    fn proxy_for(&self, address: Destination) -> Option<&UpstreamProxy> {
        (self.upstream_proxy.as_ref()).filter(|_| !address.is_internal())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guests_choice_leads_and_families_alternate() {
        let parse = |list: &str| -> Vec<IpAddr> {
            list.split(' ').map(|text| text.parse().unwrap()).collect()
        };
        let found = parse("192.0.2.1 192.0.2.2 192.0.2.3 2001:db8::1");
        assert_eq!(
            order(found.clone(), found[1]),
            parse("192.0.2.2 2001:db8::1 192.0.2.1 192.0.2.3")
        );
        assert_eq!(
            order(found, parse("2001:db8::9")[0]),
            parse("2001:db8::1 192.0.2.1 192.0.2.2 192.0.2.3")
        );
    }
}
