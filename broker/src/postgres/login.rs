//! The gateway's side of a login: verified TLS, then SCRAM and nothing weaker.

use std::io;

use postern_common::text::bounded_line;
use postern_netpolicy::{Host, Hostname};
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use rustls::CertificateError;
use rustls::Error::InvalidCertificate;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_blocking;
use tokio_rustls::client::TlsStream;

use super::startup::{Startup, TLS};
use super::{ALPN, message, packet};
use crate::mask::Needles;
use crate::socket::Socket;
use crate::{Broker, Secret};

/// For all that a server says before it is ready.
const MAX_WELCOME: usize = 256 << 10;
/// An error's field with this SQLSTATE.
const INVALID_PASSWORD: &[u8] = b"C28P01";
const MAX_COMPLAINT: usize = 300;
const OK: u32 = 0;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

pub(super) type Origin = TlsStream<Socket>;

/// The server's messages that are meant for the guest, up to its first `ReadyForQuery`.
#[derive(Default)]
pub(super) struct Welcome {
    pub messages: Vec<u8>,
    pub cancel_key: Option<Vec<u8>>,
}

struct Dialogue<'a> {
    origin: &'a mut Origin,
    welcome: Welcome,
    password: Needles,
    /// The name of the secret that holds it.
    secret: &'a str,
}

pub(super) async fn secure(
    broker: &Broker,
    host: &Hostname,
    mut origin: Socket,
) -> io::Result<Origin> {
    origin.write_all(&packet(&TLS.to_be_bytes())).await?;
    if origin.read_u8().await? != b'S' {
        return Err(io::Error::other(format!(
            "{host} offers no TLS; turn `ssl` on there"
        )));
    }
    let name = Host::Name(host.clone());
    let secured = broker.origins.connect(&name, &[ALPN], origin).await;
    secured.map_err(|error| {
        let remedy = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(InvalidCertificate(CertificateError::UnknownIssuer)) => {
                "; a private authority goes in the gateway's --upstream-ca"
            }
            // As `openssl req -x509` and `openssl x509 -req` make them unless told otherwise.
            Some(InvalidCertificate(CertificateError::Other(_))) => {
                "; issue its certificate again with a subjectAltName and CA:FALSE, and give its signer to --upstream-ca"
            }
            _ => "",
        };
        io::Error::other(format!("TLS to {host} failed: {error}{remedy}"))
    })
}

pub(super) async fn log_in(
    origin: &mut Origin,
    startup: &Startup,
    secret: &str,
    password: Secret,
) -> io::Result<Welcome> {
    let mut server = Dialogue {
        origin,
        welcome: Welcome::default(),
        password: Needles::default(),
        secret,
    };
    server.password.add(password.expose());
    server.say(&startup.encode()).await?;
    let offered = server.expect(SASL).await?;
    if !offered
        .split(|byte| *byte == 0)
        .any(|name| name == SCRAM_SHA_256.as_bytes())
    {
        return Err(no_scram());
    }
    // The certificate has bound the channel to the server already.
    let mut scram = ScramSha256::new(password.expose(), ChannelBinding::unsupported());
    let length = (scram.message().len() as u32).to_be_bytes();
    let first = [SCRAM_SHA_256.as_bytes(), b"\0", &length, scram.message()].concat();
    server.say(&message(b'p', &first)).await?;
    let challenge = server.expect(SASL_CONTINUE).await?;
    // The server chooses how long this takes.
    let mut scram = spawn_blocking(move || scram.update(&challenge).map(|()| scram)).await??;
    server.say(&message(b'p', scram.message())).await?;
    scram.finish(&server.expect(SASL_FINAL).await?)?;
    server.expect(OK).await?;
    server
        .welcome
        .messages
        .extend(message(b'R', &OK.to_be_bytes()));
    loop {
        let (tag, body) = server.hear().await?;
        server.welcome.messages.extend(message(tag, &body));
        match tag {
            b'K' => server.welcome.cancel_key = Some(body),
            b'R' => return Err(no_scram()),
            b'Z' | b'E' => return Ok(server.welcome),
            _ => {}
        }
    }
}

impl Dialogue<'_> {
    async fn say(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.origin.write_all(bytes).await?;
        self.origin.flush().await
    }

    async fn hear(&mut self) -> io::Result<(u8, Vec<u8>)> {
        let tag = self.origin.read_u8().await?;
        let length = (self.origin.read_u32().await? as usize).checked_sub(4);
        let length = length.filter(|length| self.welcome.messages.len() + length <= MAX_WELCOME);
        let mut body = vec![0; length.ok_or(io::Error::other("the server's welcome is too long"))?];
        self.origin.read_exact(&mut body).await?;
        Ok((tag, body))
    }

    /// The data of the next authentication request, which must be this one.
    async fn expect(&mut self, request: u32) -> io::Result<Vec<u8>> {
        loop {
            match self.hear().await? {
                (b'R', body) => {
                    let data = body.strip_prefix(&request.to_be_bytes());
                    return data.map(Vec::from).ok_or_else(no_scram);
                }
                // The protocol's version, and notices.
                (tag @ (b'v' | b'N'), body) => self.welcome.messages.extend(message(tag, &body)),
                (b'E', fields) => {
                    let mut fields = fields.split(|byte| *byte == 0);
                    let is_password = fields.clone().any(|field| field == INVALID_PASSWORD);
                    let said = fields.find_map(|field| field.strip_prefix(b"M"));
                    let said = self.password.blank(said.unwrap_or_default());
                    let said =
                        bounded_line(String::from_utf8_lossy(&said).into_owned(), MAX_COMPLAINT);
                    let remedy = match is_password {
                        true => format!("; check the secret `{}`", self.secret),
                        false => String::new(),
                    };
                    return Err(io::Error::other(format!(
                        "the server refused the login: {said}{remedy}"
                    )));
                }
                _ => return Err(io::Error::other("the server does not speak PostgreSQL")),
            }
        }
    }
}

fn no_scram() -> io::Error {
    io::Error::other(
        "the server does not ask for SCRAM; use `scram-sha-256` in its pg_hba.conf, and set a password that is stored as MD5 again",
    )
}
