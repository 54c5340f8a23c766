//! Connections that are relayed unread: uninspected TLS, and protocols without a name.

use postern_netpolicy::Layer;
use tokio::io::AsyncWriteExt;

use super::copy::{copy_both_ways, pipe_both_ways};
use super::copy_half::Screen;
use crate::dial::{Failure, dial};
use crate::gate::{Admission, Claim, Pass, Reason, Refusal};
use crate::journal::Entry;
use crate::sandbox::Sandbox;
use crate::sniff::{Watch, WatchVerdict};
use crate::socket::Socket;

/// A fatal `access_denied` alert.
const ACCESS_DENIED: [u8; 7] = [0x15, 3, 3, 0, 2, 2, 49];

/// Hands the connection back untouched if its host must be intercepted, or with a person's refusal,
/// which an alert could not carry.
pub(super) async fn splice_tls(
    sandbox: &Sandbox,
    mut guest: Socket,
    claim: &Claim,
) -> Option<(Socket, Option<Refusal>)> {
    let entry = Entry::new(sandbox, Layer::Tls, claim);
    let mut claim = claim.clone();
    let verdict = tokio::select! {
        biased;
        verdict = sandbox.judge_or_ask(&mut claim, &entry) => verdict,
        // A yes for one use is then left for its retry.
        () = guest.hung_up() => return None,
    };
    match connect(sandbox, &claim, verdict, &entry).await {
        Ok((pass, origin)) => {
            carry(&mut guest, origin, &pass, &entry, None::<Screen>).await;
            drop(guest);
        }
        Err(Failure::Refused(refusal)) if matches!(refusal.reason(), Reason::NeedsInspection) => {
            entry.discard();
            return Some((guest, None));
        }
        Err(Failure::Refused(refusal)) if refusal.is_answer() => {
            entry.refused(&refusal);
            return Some((guest, Some(refusal)));
        }
        Err(Failure::Refused(refusal)) => refuse_tls(guest, entry, &refusal).await,
        Err(failure) => {
            entry.failed(&failure);
            guest.reset();
        }
    }
    None
}

pub(super) async fn refuse_tls(mut guest: Socket, entry: Entry, refusal: &Refusal) {
    entry.refused(refusal);
    // Logged before it is answered, so that a guest that asks why finds the record.
    drop(entry);
    if guest.write_all(&ACCESS_DENIED).await.is_ok() {
        guest.linger().await;
    }
}

/// Hands the connection back, rewound, if its client turns out to speak TLS or HTTP.
pub(super) async fn splice_nameless(
    sandbox: &Sandbox,
    mut guest: Socket,
    claim: &Claim,
) -> Option<Socket> {
    let entry = Entry::new(sandbox, Layer::Tcp, claim);
    let mut claim = claim.clone();
    let verdict = sandbox.judge_or_ask(&mut claim, &entry).await;
    let (pass, origin) = match connect(sandbox, &claim, verdict, &entry).await {
        Ok(connected) => connected,
        Err(failure) => {
            entry.failed(&failure);
            drop(entry);
            guest.reset();
            return None;
        }
    };
    let mut watch = Watch::default();
    let mut rewind = None;
    let screen = |bytes: &[u8]| match watch.see(bytes) {
        WatchVerdict::Harmless => Ok(()),
        WatchVerdict::TooLong => Err(Refusal::malformed("the request line is too long").into()),
        WatchVerdict::Named(opening) => {
            rewind = Some(opening);
            Err(std::io::Error::other("the client spoke late, and is judged by its name").into())
        }
    };
    carry(&mut guest, origin, &pass, &entry, Some(screen)).await;
    let Some(opening) = rewind else {
        drop(guest);
        return None;
    };
    guest.reset_on_drop(false);
    guest.unread(opening);
    Some(guest)
}

async fn connect(
    sandbox: &Sandbox,
    claim: &Claim,
    verdict: Result<Admission, Refusal>,
    entry: &Entry,
) -> Result<(Pass, Socket), Failure> {
    let admission = verdict?;
    entry.admitted(&admission);
    sandbox.gate.uploads.check(&admission.permit, 1)?;
    dial(sandbox, claim, &admission.route, false).await
}

/// Leaves both sockets set to end with a reset, unless the connection ends in good order.
async fn carry(
    guest: &mut Socket,
    mut origin: Socket,
    pass: &Pass,
    entry: &Entry,
    screen: Option<impl FnMut(&[u8]) -> Result<(), Failure>>,
) {
    // Set beforehand to cover a sandbox that stops, where a close would pass for a whole stream.
    guest.reset_on_drop(true);
    origin.reset_on_drop(true);
    let copying = async {
        match screen {
            Some(screen) => copy_both_ways(&mut *guest, &mut origin, pass, entry, screen).await,
            None => pipe_both_ways(guest, &mut origin, pass, entry).await,
        }
    };
    match entry.follow(pass, copying).await {
        Ok(()) => {
            entry.ended("closed");
            guest.reset_on_drop(false);
            origin.reset_on_drop(false);
        }
        Err(failure) => entry.failed(&failure),
    }
}
