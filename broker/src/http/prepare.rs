//! What an exchange works out before anything is dialled: its operations, the verdict and the
//! credential.

use std::io;
use std::time::Duration;

use chrono::Utc;
use http::Method;
use postern_netpolicy::{Call, CallKind, Dialect, Layer, Operation, Permit};
use tokio::time::timeout;

use super::exchange::Exchange;
use super::source::Source;
use super::{calls, git, head, mcp};
use crate::Content;
use crate::credentials::{Injection, MAX_CHUNK};
use crate::dial::Failure;
use crate::gate::{Admission, Reason, Refusal};
use crate::journal::Entry;
use crate::sandbox::MemoryBudget;

/// Of a body that must be hashed or filled in before its request is sent.
const MAX_WHOLE_BODY: usize = 32 << 20;
/// How much of a body is read, and for how long, to tell a request that asks from others.
const MAX_ASKING_BODY: usize = 1 << 20;
const ASKING_BODY_TIMEOUT: Duration = Duration::from_secs(2);
const READ_AHEAD_TIMEOUT: Duration = Duration::from_secs(120);

impl Exchange<'_> {
    /// `None` for the empty push with which git tries the way before a large one.
    pub(super) async fn judge_and_prepare(&mut self) -> Result<Option<Admission>, Failure> {
        let Some(admission) = self.judge().await? else {
            return Ok(None);
        };
        self.entry.admitted(&admission);
        self.apply_permit(&admission.permit).await?;
        Ok(Some(admission))
    }

    async fn judge(&mut self) -> Result<Option<Admission>, Refusal> {
        let sandbox = &self.session.sandbox;
        let dialects = sandbox
            .gate
            .rules()
            .dialects_at(&self.claim.target, Utc::now());
        let verdict = if dialects.is_empty() {
            self.judge_by_refs().await
        } else {
            let read = Box::pin(self.read_calls(&dialects)).await;
            read.map_err(|obstacle| Refusal::new(Reason::UnreadableCall(obstacle)))?;
            sandbox.gate.judge(&self.claim).map(Some)
        };
        match verdict {
            Err(refusal) if refusal.is_question() => Box::pin(self.ask()).await.map(Some),
            verdict => verdict,
        }
    }

    async fn read_calls(&mut self, dialects: &[Dialect]) -> Result<(), calls::Obstacle> {
        let mut whole = &[][..];
        if let Some(body) = &mut self.body {
            let budget = &self.session.sandbox.memory_budget;
            if read_up_to(body, budget, calls::MAX_BODY, READ_AHEAD_TIMEOUT)
                .await
                .is_err()
            {
                return Err(format!(
                    "its body is cut short, or over {} MiB",
                    calls::MAX_BODY >> 20
                ));
            }
            // Some servers merge them into the headers.
            body.length().ok_or("it has trailers")?;
            whole = body.start();
        }
        let reading = calls::read(dialects, &self.head, whole)?;
        self.claim = self.claim.performing(&reading.operations);
        self.claim.is_read = true;
        self.calls = Some(reading);
        Ok(())
    }

    async fn ask(&mut self) -> Result<Admission, Refusal> {
        let sandbox = &self.session.sandbox;
        let mut is_complete = true;
        if let Some(body) = self.body.as_mut().filter(|_| self.calls.is_none()) {
            is_complete = read_up_to(
                body,
                &sandbox.memory_budget,
                MAX_ASKING_BODY,
                ASKING_BODY_TIMEOUT,
            )
            .await
            .is_ok();
        }
        let body = self.body.as_ref().map_or(&[][..], Source::start);
        let is_mcp = self
            .calls
            .as_ref()
            .is_some_and(|it| it.dialect == Dialect::Mcp);
        let parameters = is_mcp.then(|| mcp::parameters(body));
        let body = parameters.as_ref().map_or(body, String::as_bytes);
        let content = Content::of(&self.head, body, is_complete);
        sandbox
            .ask(&mut self.claim, self.entry, Some(content))
            .await
    }

    /// Any answer may come on a stream that a GET opens.
    pub(super) fn may_list_tools(&self) -> bool {
        let lists =
            |call: &Call| call.kind() == CallKind::Method && call.name() == Call::LIST_TOOLS;
        self.calls.as_ref().is_some_and(|reading| {
            let mut calls = reading.operations.iter().filter_map(Operation::call);
            reading.dialect == Dialect::Mcp && (self.head.method == Method::GET || calls.any(lists))
        })
    }

    async fn judge_by_refs(&mut self) -> Result<Option<Admission>, Refusal> {
        let sandbox = &self.session.sandbox;
        let unread = sandbox.gate.judge(&self.claim);
        let depends_on_refs = git::is_push(&self.head)
            && match &unread {
                Ok(admission) => admission.permit.restricts_requests(),
                Err(refusal) => refusal.is_about_requests(),
            };
        let Some(body) = self.body.as_mut().filter(|_| depends_on_refs) else {
            return unread.map(Some);
        };
        self.reserved = Some(sandbox.memory_budget.reserve(git::FOOTPRINT).await);
        let read = timeout(READ_AHEAD_TIMEOUT, Box::pin(git::read(&self.head, body))).await;
        let obstacle = match read.unwrap_or(Err("its list of refs was too slow to come")) {
            Ok(commands) if commands.updates.is_empty() => return Ok(None),
            Ok(commands) => {
                let commands = self.push.insert(commands);
                if !commands.has_options {
                    let updates = commands.updates.iter().cloned().map(Operation::Push);
                    self.claim = self.claim.performing(&Vec::from_iter(updates));
                    return sandbox.gate.judge(&self.claim).map(Some);
                }
                "it has push options, which can act on other branches"
            }
            Err(obstacle) => obstacle,
        };
        // A rule for the path itself admits any push.
        (unread.map(Some)).map_err(|refusal| refusal.because(Reason::UnreadablePush(obstacle)))
    }

    /// Checks what a permit demands beyond the policy's decision, and gets what it grants.
    pub(super) async fn apply_permit(&mut self, permit: &Permit) -> Result<(), Failure> {
        if permit.restricts_requests() && head::has_override(&self.head.headers) {
            let problem = "headers that override the method or path are refused on this host";
            return Err(Refusal::under(permit, Reason::Malformed(problem)).into());
        }
        let sandbox = &self.session.sandbox;
        let size = (head::size(&self.head) as u64).saturating_add(self.length().unwrap_or(0));
        sandbox.gate.uploads.check(permit, size)?;
        if Injection::serves(self.injection.as_ref(), permit) {
            return Ok(());
        }
        if self.injection.as_ref().is_some_and(|it| it.has_filled_body) {
            return Err(Refusal::under(permit, Reason::CredentialWithdrawn).into());
        }
        self.injection = Injection::prepare(sandbox, permit, &self.host, &self.head).await?;
        let mut whole = &[][..];
        if self.injection.as_ref().is_some_and(Injection::signs_chunks) {
            self.reserved = None;
            self.reserved = Some(sandbox.memory_budget.reserve(2 * MAX_CHUNK).await);
        }
        if let Some(body) = &mut self.body
            && self.injection.as_ref().is_some_and(Injection::needs_body)
        {
            whole = Box::pin(read_whole(body, &sandbox.memory_budget, permit)).await?;
            // Afresh, since the guest chose how long that took and the secret may be gone.
            self.injection = Injection::prepare(sandbox, permit, &self.host, &self.head).await?;
        }
        let Some(injection) = &mut self.injection else {
            return Ok(());
        };
        let filled = injection.cover(permit, &self.head, whole);
        let filled = filled.map_err(|reason| Refusal::under(permit, reason))?;
        if let Some((filled, body)) = filled.zip(self.body.as_mut()) {
            body.replace(&filled);
        }
        Ok(())
    }

    /// The exchange's own record names its first operation. Each other gets one here.
    pub(super) fn log_other_operations(&self) {
        let sandbox = &self.session.sandbox;
        for operation in self.claim.other_operations.iter() {
            let claim = self.claim.performing(std::slice::from_ref(operation));
            if let Ok(admission) = sandbox.gate.judge(&claim) {
                let entry = Entry::new(sandbox, Layer::Http, &claim);
                entry.admitted(&admission);
                entry.injected(&admission.permit);
                entry.ended(match operation {
                    Operation::Push(_) => "sent in one push with other refs",
                    Operation::Call(_) => "sent in one request with other calls",
                });
            }
        }
    }
}

async fn read_up_to<'a>(
    body: &'a mut Source,
    budget: &MemoryBudget,
    limit: usize,
    time_limit: Duration,
) -> io::Result<&'a [u8]> {
    let limit = body.length().unwrap_or(u64::MAX).min(limit as u64) as usize;
    body.reserved = None;
    body.reserved = Some(budget.reserve(limit).await);
    timeout(time_limit, body.read_all(limit)).await?
}

async fn read_whole<'a>(
    body: &'a mut Source,
    budget: &MemoryBudget,
    permit: &Permit,
) -> Result<&'a [u8], Failure> {
    match read_up_to(body, budget, MAX_WHOLE_BODY, READ_AHEAD_TIMEOUT).await {
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
            let reason = match permit.credential().and_then(|it| it.form_field.as_ref()) {
                Some(_) => {
                    Reason::Malformed("a body over 32 MiB cannot be checked for `form_field`")
                }
                None => {
                    Reason::Signing("its body is over 32 MiB and it states no x-amz-content-sha256")
                }
            };
            Err(Refusal::under(permit, reason).into())
        }
        read => Ok(read?),
    }
}
