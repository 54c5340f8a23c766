//! Answers in a PostgreSQL server's place, logs in to the real one, and then relays.
//!
//! The guest's login ends here and the gateway's begins here, so no byte of the one reaches the
//! other side. What follows is copied unread.

mod cancel;
mod login;
mod startup;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use postern_netpolicy::{Host, Hostname, Layer, NameSource, Protocol, is_stand_in};
use time::OffsetDateTime;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::credentials::secret_for;
use crate::dial::{Failure, dial};
use crate::gate::{Claim, Pass, Reason, Refusal, Visibility, connection_to};
use crate::journal::Entry;
use crate::relay::copy_both_ways;
use crate::sandbox::Sandbox;
use crate::socket::Socket;
pub(crate) use cancel::Sessions;
pub(crate) use startup::Packet;
use startup::Startup;

/// PostgreSQL's own `authentication_timeout`.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);
const ALPN: &[u8] = b"postgresql";
const TLS_HANDSHAKE: u8 = 0x16;
const INVALID_AUTHORIZATION: &str = "28000";
const CANNOT_CONNECT: &str = "08001";

/// A guest's connection to a name and port for which the policy has a login.
pub(crate) struct Caller<'a> {
    sandbox: &'a Sandbox,
    name: Hostname,
    claim: Claim,
}

impl Caller<'_> {
    /// `None` if there is no login, or if the address does not tell which name is meant.
    pub fn at(sandbox: &Sandbox, dialled: SocketAddr) -> Option<Caller<'_>> {
        let mut names = sandbox.network.names_for(dialled.ip()).into_iter();
        let name = names
            .next()
            .filter(|_| is_stand_in(dialled.ip()) || names.len() == 0)?;
        let has_login = sandbox
            .gate
            .rules()
            .has_login(&name, dialled.port(), Utc::now());
        let named = has_login.then(|| (name.clone(), NameSource::Dns))?;
        let target = connection_to(Protocol::Tcp, Some(named), dialled.port());
        let claim = sandbox.claim_at(target, sandbox.destination(dialled.ip()), Visibility::Login);
        Some(Caller {
            sandbox,
            name,
            claim,
        })
    }

    pub async fn serve(self, mut guest: Socket) -> io::Result<()> {
        // A client may ask for GSSAPI, then for TLS, or start with TLS unasked.
        for _ in 0..2 {
            if timeout(LOGIN_TIMEOUT, guest.peek()).await?? == TLS_HANDSHAKE {
                break;
            }
            match timeout(LOGIN_TIMEOUT, Packet::read(&mut guest)).await? {
                Ok(Packet::Gss) => guest.write_all(b"N").await?,
                Ok(Packet::Tls) => {
                    guest.write_all(b"S").await?;
                    break;
                }
                packet => {
                    let pass = self.answer(&mut guest, packet).await;
                    drop((guest, pass));
                    return Ok(());
                }
            }
        }
        let mut guest = timeout(LOGIN_TIMEOUT, self.accept_tls(guest)).await??;
        let packet = timeout(LOGIN_TIMEOUT, Packet::read(&mut guest)).await?;
        let pass = self.answer(&mut guest, packet).await;
        drop((guest, pass));
        Ok(())
    }

    async fn accept_tls(&self, guest: Socket) -> io::Result<TlsStream<Socket>> {
        let host = Host::Name(self.name.clone());
        let config = (self.sandbox.broker.leaves).config_for(&host, OffsetDateTime::now_utc())?;
        let mut config = (*config).clone();
        config.alpn_protocols = vec![ALPN.into()];
        TlsAcceptor::from(Arc::new(config)).accept(guest).await
    }

    /// Returns the pass, if there was one, which must outlast the guest's socket.
    async fn answer(
        &self,
        guest: &mut (impl AsyncRead + AsyncWrite + Unpin),
        packet: io::Result<Packet>,
    ) -> Option<Pass> {
        let startup = match packet {
            Ok(Packet::Startup(startup)) => Ok(startup),
            Ok(Packet::Cancel(key)) => {
                let _ = timeout(LOGIN_TIMEOUT, cancel::forward(self.sandbox, &key)).await;
                return None;
            }
            Err(error) if error.kind() != io::ErrorKind::InvalidData => return None,
            _ => Err(Refusal::new(Reason::NeedsLogin)),
        };
        let entry = Entry::new(self.sandbox, Layer::Tcp, &self.claim);
        let (mut pass, mut is_relaying) = (None, false);
        let session = async {
            let startup = startup?;
            entry.performs(&startup.summary());
            let (held, origin) = self.connect(&startup, &entry).await?;
            let pass = pass.insert(held);
            let relaying = self.relay(guest, origin, &startup, pass, &entry, &mut is_relaying);
            entry.follow(pass, relaying).await
        };
        let Err(failure) = session.await else {
            entry.ended("closed");
            return pass;
        };
        entry.failed(&failure);
        drop(entry);
        // In the middle of the server's messages, one of ours could not be told from theirs.
        if !is_relaying {
            let refusal = match failure {
                Failure::Refused(refusal) => fatal(INVALID_AUTHORIZATION, &refusal),
                Failure::Broken(error) => fatal(CANNOT_CONNECT, &error),
            };
            let telling = async { guest.write_all(&refusal).await.and(guest.shutdown().await) };
            let _ = timeout(Duration::from_secs(1), telling).await;
        }
        pass
    }

    async fn connect(&self, startup: &Startup, entry: &Entry) -> Result<(Pass, Socket), Failure> {
        let mut claim = self.claim.clone();
        let admission = self.sandbox.judge_or_ask(&mut claim, entry).await?;
        entry.admitted(&admission);
        startup.check(&admission.permit)?;
        self.sandbox.gate.uploads.check(&admission.permit, 1)?;
        match dial(self.sandbox, &claim, &admission.route, false).await {
            Err(Failure::Broken(error)) => {
                let (name, port) = (&self.name, claim.port());
                Err(
                    io::Error::other(format!("the gateway cannot reach {name}:{port}: {error}"))
                        .into(),
                )
            }
            dialled => dialled,
        }
    }

    async fn relay(
        &self,
        guest: &mut (impl AsyncRead + AsyncWrite + Unpin),
        origin: Socket,
        startup: &Startup,
        pass: &Pass,
        entry: &Entry,
        is_relaying: &mut bool,
    ) -> Result<(), Failure> {
        // The rules may have changed since the first check.
        let (broker, permit) = (&self.sandbox.broker, &pass.admission().permit);
        startup.check(permit)?;
        let secret = permit
            .credential()
            .and_then(|credential| credential.secret());
        let (host, secret) = (&self.name, secret.unwrap_or_default());
        let password = secret_for(broker, secret, host).await;
        let password = password.map_err(|reason| Refusal::under(permit, reason))?;
        let logging_in = async {
            let mut origin = login::secure(broker, host, origin).await?;
            entry.injected(permit);
            let welcome = login::log_in(&mut origin, startup, secret, password).await?;
            Ok::<_, io::Error>((origin, welcome))
        };
        let logged_in = timeout(LOGIN_TIMEOUT, logging_in).await;
        let (mut origin, welcome) = logged_in.map_err(io::Error::from)??;
        let _listed = self.sandbox.sessions.list(welcome.cancel_key, pass.claim());
        *is_relaying = true;
        guest.write_all(&welcome.messages).await?;
        guest.flush().await?;
        match copy_both_ways(guest, &mut origin, pass, entry, |_| Ok(())).await {
            // Either side may hang up on the other's goodbye, without waiting for TLS to end.
            Err(Failure::Broken(error)) if is_hang_up(&error) => Ok(()),
            copied => copied,
        }
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected, UnexpectedEof};
    matches!(
        error.kind(),
        BrokenPipe | ConnectionReset | NotConnected | UnexpectedEof
    )
}

fn fatal(code: &str, cause: &dyn std::fmt::Display) -> Vec<u8> {
    let cause = cause.to_string().replace('\0', "");
    message(
        b'E',
        format!("SFATAL\0VFATAL\0C{code}\0Mpostern: {cause}\0\0").as_bytes(),
    )
}

fn message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &packet(body)].concat()
}

/// After a length that counts itself.
fn packet(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 4).to_be_bytes()[..], body].concat()
}
