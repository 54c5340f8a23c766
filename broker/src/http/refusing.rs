//! Tells the guest why its request did not go through, in the form that its client reads.

use std::time::Duration;

use chrono::Utc;
use http::StatusCode;
use http::header::EXPECT;
use postern_netpolicy::{Dialect, Layer, Target};
use tokio::time::timeout;

use super::answers::{self, Answer};
use super::calls::Reading;
use super::exchange::{Exchange, UPLOAD_GRACE};
use super::mcp;
use crate::dial::Failure;
use crate::gate::Refusal;
use crate::journal::Entry;

/// Git reads no report until it has sent its whole pack.
const PACK_GRACE: Duration = Duration::from_secs(120);

impl Exchange<'_> {
    pub(super) async fn explain(mut self, failure: &Failure) {
        self.entry.failed(failure);
        if let Failure::Refused(refusal) = failure {
            self.log_other_denials(refusal);
        }
        let Some(reply) = self.reply.take() else {
            return;
        };
        let report = match (failure, &self.push) {
            (Failure::Refused(refusal), Some(push)) => push.report(
                &refusal.to_string(),
                refusal.target().and_then(Target::push),
            ),
            _ => None,
        };
        // Logged before it is answered, so that a guest that asks why finds the record.
        if let Some(report) = report {
            self.entry.finish();
            self.discard_body(PACK_GRACE).await;
            let _ = reply.send(answers::git_report(report));
            return;
        }
        if let (Failure::Refused(refusal), Some(calls)) = (failure, &self.calls)
            && !calls.ids.is_empty()
        {
            let _ = reply.send(self.refuse_mcp(refusal, calls));
            return;
        }
        self.entry.answered(answers::status_of(failure).0);
        let record = self.entry.finish();
        let rules = self.session.sandbox.gate.rules();
        let is_graphql =
            (rules.dialects_at(&self.claim.target, Utc::now())).contains(&Dialect::GraphQl);
        let _ = reply.send(answers::explain(
            failure,
            &record,
            &self.head.headers,
            is_graphql,
        ));
        // Many clients read no answer until they have sent everything. Over HTTP/2, an unread body
        // resets the stream, and curl then reports that in place of the answer.
        if !self.head.headers.contains_key(EXPECT) {
            self.discard_body(UPLOAD_GRACE).await;
        }
    }

    /// The refusal names one call, behind which no other that is denied may hide.
    fn log_other_denials(&self, refusal: &Refusal) {
        let sandbox = &self.session.sandbox;
        let named = refusal.target().and_then(Target::operation);
        let calls = self.calls.iter().flat_map(|it| &it.operations);
        for call in calls.filter(|it| named.is_some_and(|named| named != *it)) {
            let claim = self.claim.performing(std::slice::from_ref(call));
            if let Err(own) = sandbox.gate.judge(&claim) {
                Entry::new(sandbox, Layer::Http, &claim).refused(&own);
            }
        }
    }

    pub(super) async fn discard_body(&mut self, time_limit: Duration) {
        if let Some(body) = &mut self.body {
            let _ = timeout(time_limit, body.discard()).await;
        }
    }

    /// A client passes an error on to its model only if the status says that all is well.
    fn refuse_mcp(&self, refusal: &Refusal, calls: &Reading) -> Answer {
        let record = self.entry.finish();
        let details = answers::details(refusal.http_form().1, &record);
        let errors = mcp::errors(calls, &answers::sentence(&record), &details);
        let url = self.head.uri.path_and_query().map_or("", |it| it.as_str());
        if !self
            .session
            .sandbox
            .event_streams
            .send(&self.host, url, &errors)
        {
            return answers::uncached("application/json", errors.into());
        }
        let mut accepted = answers::uncached("text/plain", Default::default());
        *accepted.status_mut() = StatusCode::ACCEPTED;
        accepted
    }
}
