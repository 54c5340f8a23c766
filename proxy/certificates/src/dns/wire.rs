//! One DNS message to one server, and its reply.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hickory_proto::op::{Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, RecordType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

pub(super) const PORT: u16 = 53;
const UDP_TIMEOUT: Duration = Duration::from_secs(2);
const TCP_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn question(name: &Name, kind: RecordType) -> Message {
    let mut message = Message::query();
    message.add_query(Query::query(name.clone(), kind));
    message
}

/// The reply of the first server that knows, even if it knows that there is no such name.
pub(super) async fn ask(servers: &[SocketAddr], name: &Name, kind: RecordType) -> Option<Message> {
    let mut question = question(name, kind);
    question.metadata.recursion_desired = true;
    for server in servers {
        let reply = match timeout(UDP_TIMEOUT, over_udp(*server, &question)).await {
            Ok(Ok(reply)) if !reply.metadata.truncation => Ok(reply),
            _ => over_tcp(*server, &question).await.map(|(reply, _)| reply),
        };
        match reply {
            Ok(reply) if is_conclusive(&reply) => return Some(reply),
            Ok(reply) => tracing::debug!("{server} on {name}: {}", reply.metadata.response_code),
            Err(error) => tracing::debug!("{server} on {name}: {error:#}"),
        }
    }
    None
}

pub(super) fn is_conclusive(reply: &Message) -> bool {
    [ResponseCode::NoError, ResponseCode::NXDomain].contains(&reply.metadata.response_code)
}

/// What `name` is an alias of, if the reply says so.
pub(super) fn alias(reply: &Message, name: &Name) -> Option<Name> {
    reply.answers.iter().find_map(|record| match &record.data {
        RData::CNAME(target) if record.name == *name => Some(target.0.clone()),
        _ => None,
    })
}

/// A name beside `name` that nobody has defined. An alias that both have comes from a wildcard,
/// and gives way to a record at `name`.
pub(super) fn sibling(name: &Name) -> Result<Name> {
    Ok(name.base_name().prepend_label("_postern-wildcard-probe")?)
}

/// The zone that holds `name`, from the reply to a question for its SOA.
pub(super) fn zone(reply: &Message, name: &Name) -> Option<Name> {
    let mut records = reply.answers.iter().chain(&reply.authorities);
    let soa = records.find(|one| one.record_type() == RecordType::SOA && one.name.zone_of(name));
    Some(soa?.name.clone())
}

/// Also returns the reply's bytes, which its signature covers.
pub(super) async fn over_tcp(server: SocketAddr, request: &Message) -> Result<(Message, Vec<u8>)> {
    let exchange = async {
        let bytes = request.to_vec()?;
        let length = u16::try_from(bytes.len())?.to_be_bytes();
        let mut stream = TcpStream::connect(server).await?;
        stream.write_all(&[&length[..], &bytes].concat()).await?;
        let mut reply = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut reply).await?;
        Ok((read_reply(&reply, request)?, reply))
    };
    timeout(TCP_TIMEOUT, exchange).await.context("no answer")?
}

async fn over_udp(server: SocketAddr, request: &Message) -> Result<Message> {
    let socket = match server {
        SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?,
        SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).await?,
    };
    socket.connect(server).await?;
    socket.send(&request.to_vec()?).await?;
    let mut reply = vec![0; 4096];
    let length = socket.recv(&mut reply).await?;
    read_reply(&reply[..length], request)
}

fn read_reply(bytes: &[u8], request: &Message) -> Result<Message> {
    let reply = Message::from_vec(bytes).context("the reply is not DNS")?;
    ensure!(
        reply.metadata.message_type == MessageType::Response
            && reply.metadata.id == request.metadata.id
            && (reply.queries.is_empty() || reply.queries == request.queries),
        "the reply is to another question"
    );
    Ok(reply)
}
