//! The gateway's one way to ask upstream, with one cache for all sandboxes.

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::{Name, RData, RecordType};
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::{DnsError, NetError};
use hickory_resolver::system_conf::read_system_conf;
use tokio::time::timeout;

use crate::Hostname;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
/// Below the five seconds after which stub resolvers give up on a server.
pub(super) const DEADLINE: Duration = Duration::from_secs(4);
/// Some servers never answer AAAA queries. Once there are IPv4 addresses, wait only this long.
const IPV6_GRACE: Duration = Duration::from_millis(250);
/// A name that was just created should not stay missing for every sandbox.
const MAX_NEGATIVE_TTL: Duration = Duration::from_secs(30);
const CACHED_ANSWERS: u64 = 16_384;
const QUERIES_PER_CONNECTION: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ResolveError {
    #[error("the name has no address")]
    NotFound,
    #[error("{0}")]
    Failed(String),
}

/// Asks for exactly the name given: there is no search list and no hosts file.
#[derive(Clone)]
pub struct Resolver(Arc<TokioResolver>);

/// The records of one type that a name has, at the end of any CNAME chain. There may be none.
#[derive(Debug, Default)]
pub(super) struct Found {
    pub records: Vec<RData>,
    pub ttl: u32,
}

impl Resolver {
    /// With no servers, uses those of `/etc/resolv.conf`.
    pub fn new(servers: &[SocketAddr]) -> Result<Resolver, ResolveError> {
        let servers = match servers {
            [] => host_servers()?,
            _ => servers.iter().map(server).collect(),
        };
        let config = ResolverConfig::from_name_servers(servers);
        let mut builder =
            TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        let options = builder.options_mut();
        options.use_hosts_file = ResolveHosts::Never;
        options.timeout = ATTEMPT_TIMEOUT;
        options.attempts = 1;
        options.negative_max_ttl = Some(MAX_NEGATIVE_TTL);
        options.cache_size = CACHED_ANSWERS;
        options.max_active_requests = QUERIES_PER_CONNECTION;
        Ok(Resolver(Arc::new(builder.build().map_err(failed)?)))
    }

    /// The name's addresses, IPv4 first; never none.
    pub async fn lookup(&self, name: &Hostname) -> Result<Vec<IpAddr>, ResolveError> {
        let mut v4 = pin!(self.addresses(name, RecordType::A));
        let mut v6 = pin!(self.addresses(name, RecordType::AAAA));
        let (v4, v6) = tokio::select! {
            v4 = &mut v4 => {
                let patience = if v4.is_ok() { IPV6_GRACE } else { DEADLINE };
                (v4, timeout(patience, v6).await.unwrap_or_else(|_| Err(timed_out())))
            }
            v6 = &mut v6 => (v4.await, v6),
        };
        match (v4, v6) {
            (Ok(v4), Ok(v6)) => Ok([v4, v6].concat()),
            (Ok(addresses), Err(_)) | (Err(_), Ok(addresses)) => Ok(addresses),
            (Err(ResolveError::NotFound), Err(error)) | (Err(error), Err(_)) => Err(error),
        }
    }

    /// `NotFound` here means that the name does not exist at all.
    pub(super) async fn query(
        &self,
        name: &Hostname,
        kind: RecordType,
    ) -> Result<Found, ResolveError> {
        let labels = name.as_str().split('.').map(str::as_bytes);
        let name = Name::from_labels(labels).map_err(|_| ResolveError::NotFound)?;
        let lookup = timeout(DEADLINE, self.0.lookup(name, kind)).await;
        match lookup.map_err(|_| timed_out())? {
            Ok(lookup) => {
                let left = lookup
                    .valid_until()
                    .saturating_duration_since(Instant::now());
                let wanted = lookup
                    .answers()
                    .iter()
                    .filter(|record| record.record_type() == kind);
                Ok(Found {
                    records: wanted.map(|record| record.data.clone()).collect(),
                    ttl: left.as_secs_f64().round() as u32,
                })
            }
            Err(NetError::Dns(DnsError::NoRecordsFound(none))) => match none.response_code {
                ResponseCode::NXDomain => Err(ResolveError::NotFound),
                _ => Ok(Found::default()),
            },
            Err(error) => Err(failed(error)),
        }
    }

    async fn addresses(
        &self,
        name: &Hostname,
        kind: RecordType,
    ) -> Result<Vec<IpAddr>, ResolveError> {
        let found = self.query(name, kind).await?;
        let addresses: Vec<IpAddr> = found.records.iter().filter_map(RData::ip_addr).collect();
        if addresses.is_empty() {
            return Err(ResolveError::NotFound);
        }
        Ok(addresses)
    }
}

fn server(address: &SocketAddr) -> NameServerConfig {
    let mut server = NameServerConfig::udp_and_tcp(address.ip());
    for connection in &mut server.connections {
        connection.port = address.port();
    }
    server
}

fn host_servers() -> Result<Vec<NameServerConfig>, ResolveError> {
    match read_system_conf() {
        Ok((config, _)) => Ok(config.name_servers),
        Err(error) => Err(ResolveError::Failed(format!(
            "/etc/resolv.conf gives no DNS server ({error}); name one with --resolver"
        ))),
    }
}

fn failed(error: NetError) -> ResolveError {
    ResolveError::Failed(format!("the upstream resolver failed: {error}"))
}

pub(super) fn timed_out() -> ResolveError {
    ResolveError::Failed("the upstream resolver did not answer in time".into())
}
