//! Ends the guest's TLS at the gateway, for hosts with a credential or HTTP rules.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use postern_netpolicy::{Host, Layer};
use rustls::AlertDescription as Alert;
use time::OffsetDateTime;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::Version;
use super::session::Session;
use crate::gate::{Pass, Refusal};
use crate::journal::Entry;
use crate::sandbox::Sandbox;
use crate::socket::Socket;
use crate::tls::ALPN_HTTP1;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
const DISTRUST: &str = "it may not trust the gateway's certificate authority";

/// Requests have their own records; the connection gets one only if it carries none.
pub(crate) async fn intercept(sandbox: &Arc<Sandbox>, guest: Socket, host: Host, pass: Pass) {
    let handle = guest.handle();
    let note = |outcome: &str| {
        let entry = Entry::new(sandbox, Layer::Tls, pass.claim());
        entry.admitted(pass.admission());
        entry.ended(outcome);
    };
    let serving = async {
        let stream = match accept(sandbox, guest, &host).await {
            Ok(stream) => stream,
            Err(error) => return note(&describe(&error)),
        };
        let version = Version::negotiated(stream.get_ref().1.alpn_protocol());
        let session = Session {
            tls_host: Some(host),
            ..Session::new(sandbox, handle.clone(), pass.address(), version)
        };
        // Some clients, Node among them, check the certificate only after the handshake.
        if session.serve(stream).await == 0 {
            note(&format!("the client sent no request; {DISTRUST}"));
        }
    };
    let revoked = async {
        let refusal = pass.revoked().await;
        Entry::new(sandbox, Layer::Tls, pass.claim()).refused(&refusal);
        handle.abort();
    };
    tokio::select! {
        biased;
        () = revoked => {}
        () = serving => return,
    }
    handle.reset().await;
}

/// Answers one request with the refusal. Over HTTP/1 only, whose connection ends with the answer, so
/// that a retry is judged anew.
pub(crate) async fn refuse_inside_tls(
    sandbox: &Arc<Sandbox>,
    guest: Socket,
    host: Host,
    dialled: SocketAddr,
    refusal: Refusal,
) {
    let handle = guest.handle();
    let refusing = async {
        let config = sandbox
            .broker
            .leaves
            .config_for(&host, OffsetDateTime::now_utc())?;
        let mut config = Arc::unwrap_or_clone(config);
        config.alpn_protocols = vec![ALPN_HTTP1.into()];
        let stream = TlsAcceptor::from(Arc::new(config)).accept(guest).await?;
        let session = Session {
            tls_host: Some(host),
            refusal: Some(refusal),
            ..Session::new(sandbox, handle, dialled, Version::Http1)
        };
        io::Result::Ok(session.serve(stream).await)
    };
    // The log has the refusal already.
    let _ = timeout(HANDSHAKE_TIMEOUT, refusing).await;
}

async fn accept(sandbox: &Sandbox, guest: Socket, host: &Host) -> io::Result<TlsStream<Socket>> {
    let leaves = &sandbox.broker.leaves;
    let acceptor = TlsAcceptor::from(leaves.config_for(host, OffsetDateTime::now_utc())?);
    timeout(HANDSHAKE_TIMEOUT, acceptor.accept(guest)).await?
}

fn describe(error: &io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::AlertReceived(
            alert @ (Alert::UnknownCA
            | Alert::BadCertificate
            | Alert::CertificateUnknown
            | Alert::CertificateExpired
            | Alert::UnsupportedCertificate),
        )) => format!("the client rejected the gateway's certificate ({alert:?})"),
        // OpenSSL can send that alert unencrypted, when it should already encrypt.
        Some(rustls::Error::DecryptError) | None => {
            format!("the client broke off the handshake; {DISTRUST}")
        }
        Some(error) => format!("the handshake with the client failed: {error}"),
    }
}
