//! What a PostgreSQL client says before it is logged in. All of it is hostile.

use std::io;

use postern_common::text::bounded_line;
use postern_netpolicy::Permit;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::packet;
use crate::gate::{Reason, Refusal};

pub(super) const CANCEL: u32 = 80_877_102;
pub(super) const TLS: u32 = 80_877_103;
const GSS: u32 = 80_877_104;
const MAJOR_VERSION: u32 = 3;
/// The server's own limit.
const MAX_PACKET: usize = 10_000;
const MAX_SHOWN_NAME: usize = 64;
/// By these, anywhere in `options`, the proxies of hosted services choose a server.
const ROUTING_WORDS: [&str; 4] = ["cluster=", "endpoint=", "project=", "reference="];

pub(crate) enum Packet {
    Tls,
    Gss,
    /// With the process id and the key of a session.
    Cancel(Vec<u8>),
    Startup(Startup),
}

#[derive(PartialEq)]
pub(crate) struct Startup {
    version: u32,
    user: Vec<u8>,
    database: Vec<u8>,
    /// But for those two.
    parameters: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Packet {
    /// Reads no further than its end, so that nothing sent before TLS counts as sent inside it.
    pub(super) async fn read(guest: &mut (impl AsyncRead + Unpin)) -> io::Result<Packet> {
        let length = guest.read_u32().await? as usize;
        if !(8..=MAX_PACKET).contains(&length) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut body = vec![0; length - 4];
        guest.read_exact(&mut body).await?;
        Packet::parse(&body).ok_or(io::ErrorKind::InvalidData.into())
    }

    pub fn parse(body: &[u8]) -> Option<Packet> {
        let (code, rest) = body.split_first_chunk()?;
        match (u32::from_be_bytes(*code), rest) {
            (TLS, []) => Some(Packet::Tls),
            (GSS, []) => Some(Packet::Gss),
            (CANCEL, key) => Some(Packet::Cancel(key.into())),
            (version, rest) if version >> 16 == MAJOR_VERSION => {
                Startup::parse(version, rest).map(Packet::Startup)
            }
            _ => None,
        }
    }
}

impl Startup {
    fn parse(version: u32, body: &[u8]) -> Option<Startup> {
        let texts = Vec::from_iter(body.strip_suffix(b"\0\0")?.split(|byte| *byte == 0));
        let (pairs, []) = texts.as_chunks() else {
            return None;
        };
        let (mut user, mut database, mut parameters) = (None, None, Vec::new());
        for &[name, value] in pairs {
            match name {
                b"" => return None,
                b"user" => user = Some(value).filter(|name| !name.is_empty()),
                b"database" => database = Some(value).filter(|name| !name.is_empty()),
                _ => parameters.push((name.into(), value.into())),
            }
        }
        Some(Startup {
            version,
            user: user?.into(),
            database: database.or(user)?.into(),
            parameters,
        })
    }

    /// For the log.
    pub fn summary(&self) -> String {
        let shown = |name| bounded_line(String::from_utf8_lossy(name).into_owned(), MAX_SHOWN_NAME);
        format!("{}@{}", shown(&self.user), shown(&self.database))
    }

    pub(super) fn check(&self, permit: &Permit) -> Result<(), Refusal> {
        let refuse = |reason| Err(Refusal::under(permit, reason));
        let Some(login) = permit.login() else {
            return refuse(Reason::CredentialWithdrawn);
        };
        if self.user != login.username.as_bytes() || self.database != login.database.as_bytes() {
            return refuse(Reason::OtherLogin(login.clone()));
        }
        match self.stays_in_database() {
            true => Ok(()),
            false => refuse(Reason::Malformed(
                "a login takes no `replication`, and only `-c NAME=VALUE` in `options`",
            )),
        }
    }

    pub fn stays_in_database(&self) -> bool {
        (self.parameters.iter()).all(|(name, value)| stays_in_database(name, value))
    }

    /// Written afresh, so that the server reads it as we did.
    pub fn encode(&self) -> Vec<u8> {
        let own = [(&b"user"[..], &self.user), (b"database", &self.database)];
        let others = self
            .parameters
            .iter()
            .map(|(name, value)| (&name[..], value));
        let mut body = self.version.to_be_bytes().to_vec();
        for (name, value) in own.into_iter().chain(others) {
            body.extend([name, b"\0", value, b"\0"].concat());
        }
        body.push(0);
        packet(&body)
    }
}

/// A replication connection reads every database.
fn stays_in_database(name: &[u8], value: &[u8]) -> bool {
    if name != b"options" {
        return !name.eq_ignore_ascii_case(b"replication");
    }
    let value = String::from_utf8_lossy(value).to_lowercase();
    let value = value.replace("\\\\", "_").replace("\\ ", "_");
    if ROUTING_WORDS
        .iter()
        .any(|word| value.replace('\\', "").contains(word))
    {
        return false;
    }
    let mut words = value.split_whitespace();
    while let Some(word) = words.next() {
        let setting = match word {
            "-c" => words.next(),
            _ => word.strip_prefix("-c").or(word.strip_prefix("--")),
        };
        if !setting.is_some_and(|setting| setting.contains('=')) {
            return false;
        }
    }
    true
}
