//! A DNS server that answers from a table and records what it was asked.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use hickory_proto::op::{Message, Metadata, ResponseCode};
use hickory_proto::rr::rdata::svcb::{Alpn, EchConfigList, SvcParamKey, SvcParamValue};
use hickory_proto::rr::rdata::{CNAME, HTTPS, SVCB};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

use crate::sockets::accept_each;
use crate::world::{Internet, Task};

const DEFAULT_TTL: u32 = 60;
const MAX_ALIAS_CHAIN: usize = 16;

#[derive(Clone, Debug)]
pub enum DnsRecord {
    /// An A or AAAA record.
    Address(IpAddr),
    Cname(String),
    /// An HTTPS record that offers h3 and an encrypted ClientHello.
    Https,
    Other(RData),
}

impl From<IpAddr> for DnsRecord {
    fn from(address: IpAddr) -> Self {
        Self::Address(address)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct DnsQuery {
    /// In lower case, without the trailing dot.
    pub name: String,
    pub kind: RecordType,
    pub over_tcp: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Outage {
    Silence,
    ServerFailure,
}

/// Serves UDP and TCP. Follows aliases like a recursive resolver; unknown names get NXDOMAIN.
pub struct DnsServer {
    address: SocketAddr,
    zone: Arc<Mutex<Zone>>,
    _tasks: [Task; 2],
}

#[derive(Default)]
struct Zone {
    records: HashMap<String, Vec<(u32, RData)>>,
    queries: Vec<DnsQuery>,
    outage: Option<Outage>,
}

impl DnsServer {
    pub(crate) fn start(internet: &Internet, address: SocketAddr) -> Result<Self> {
        let zone = Arc::<Mutex<Zone>>::default();
        let udp = internet.spawn(serve_udp(internet.bind_udp(address)?, zone.clone()));
        let shared = zone.clone();
        let tcp = internet.spawn(accept_each(internet.listen(address)?, move |stream| {
            serve_tcp(stream, shared.clone())
        }));
        Ok(Self {
            address,
            zone,
            _tasks: [udp, tcp],
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Adds a record with a TTL of a minute. `name` may start with `*.`.
    pub fn add(&self, name: &str, record: impl Into<DnsRecord>) {
        let records = &mut self.zone.lock().unwrap().records;
        let entry = (DEFAULT_TTL, record.into().into_data());
        let known = records.entry(canonical(name)).or_default();
        if !known.contains(&entry) {
            known.push(entry);
        }
    }

    /// Replaces all records of `name`.
    pub fn set<R: Into<DnsRecord>>(
        &self,
        name: &str,
        ttl: u32,
        records: impl IntoIterator<Item = R>,
    ) {
        let records = records.into_iter();
        let records = records.map(|record| (ttl, record.into().into_data()));
        let mut zone = self.zone.lock().unwrap();
        zone.records.insert(canonical(name), records.collect());
    }

    pub fn remove(&self, name: &str) {
        self.zone.lock().unwrap().records.remove(&canonical(name));
    }

    /// Questions are still recorded during an outage.
    pub fn set_outage(&self, outage: Option<Outage>) {
        self.zone.lock().unwrap().outage = outage;
    }

    /// Every question so far, oldest first.
    pub fn queries(&self) -> Vec<DnsQuery> {
        self.zone.lock().unwrap().queries.clone()
    }

    pub fn was_asked_for(&self, name: &str) -> bool {
        let name = canonical(name);
        self.queries().iter().any(|query| query.name == name)
    }
}

impl DnsRecord {
    fn into_data(self) -> RData {
        match self {
            Self::Address(IpAddr::V4(address)) => RData::A(address.into()),
            Self::Address(IpAddr::V6(address)) => RData::AAAA(address.into()),
            Self::Cname(target) => {
                let target = Name::from_ascii(canonical(&target) + ".");
                RData::CNAME(CNAME(target.expect("the alias names a valid host")))
            }
            Self::Https => {
                let alpn = SvcParamValue::Alpn(Alpn(vec!["h3".into(), "h2".into()]));
                let ech = SvcParamValue::EchConfigList(EchConfigList(vec![0, 2, 0xfe, 0x0d]));
                let params = vec![(SvcParamKey::Alpn, alpn), (SvcParamKey::EchConfigList, ech)];
                RData::HTTPS(HTTPS(SVCB::new(1, Name::root(), params)))
            }
            Self::Other(data) => data,
        }
    }
}

impl Zone {
    fn answer(&mut self, packet: &[u8], over_tcp: bool) -> Option<Vec<u8>> {
        let request = Message::from_vec(packet).ok()?;
        let question = request.queries.first()?;
        self.queries.push(DnsQuery {
            name: canonical(&question.name.to_ascii()),
            kind: question.query_type,
            over_tcp,
        });

        let mut response = Message::response(request.metadata.id, request.metadata.op_code);
        response.metadata = Metadata::response_from_request(&request.metadata);
        response.metadata.recursion_available = true;
        response.add_query(question.clone());
        match self.outage {
            None => self.resolve(question.name.clone(), question.query_type, &mut response),
            Some(Outage::ServerFailure) => response.metadata.response_code = ResponseCode::ServFail,
            Some(Outage::Silence) => return None,
        }

        let whole = response.to_vec().ok()?;
        if over_tcp || whole.len() <= request.max_payload().into() {
            return Some(whole);
        }
        response.truncate().to_vec().ok()
    }

    fn resolve(&self, mut name: Name, kind: RecordType, response: &mut Message) {
        for _ in 0..MAX_ALIAS_CHAIN {
            let Some(records) = self.find(&canonical(&name.to_ascii())) else {
                response.metadata.response_code = ResponseCode::NXDomain;
                return;
            };
            let mut alias = None;
            for (ttl, data) in records {
                match data {
                    _ if data.record_type() == kind => {}
                    RData::CNAME(target) => alias = Some(target.0.clone()),
                    _ => continue,
                }
                response.add_answer(Record::from_rdata(name.clone(), *ttl, data.clone()));
            }
            let Some(alias) = alias else { return };
            name = alias;
        }
    }

    fn find(&self, name: &str) -> Option<&Vec<(u32, RData)>> {
        self.records.get(name).or_else(|| {
            let mut parents = name.match_indices('.').map(|(dot, _)| &name[dot..]);
            parents.find_map(|parent| self.records.get(&format!("*{parent}")))
        })
    }
}

fn canonical(name: &str) -> String {
    name.trim_end_matches('.').to_ascii_lowercase()
}

async fn serve_udp(socket: UdpSocket, zone: Arc<Mutex<Zone>>) {
    let mut packet = [0; 4096];
    while let Ok((length, client)) = socket.recv_from(&mut packet).await {
        let answer = zone.lock().unwrap().answer(&packet[..length], false);
        if let Some(answer) = answer {
            let _ = socket.send_to(&answer, client).await;
        }
    }
}

async fn serve_tcp(mut stream: TcpStream, zone: Arc<Mutex<Zone>>) -> Result<()> {
    loop {
        let mut packet = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut packet).await?;
        let Some(answer) = zone.lock().unwrap().answer(&packet, true) else {
            return Ok(());
        };
        stream.write_u16(answer.len().try_into()?).await?;
        stream.write_all(&answer).await?;
    }
}
