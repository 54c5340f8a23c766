//! Servers that refuse a port URL's `Host` or `Origin`, because they expect to be on a laptop.
//!
//! Most applications are best served by the true headers, from which they build URLs. So one is
//! replaced only for a server that a `probe` has found to refuse it.

mod probe;
mod rewrite;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pingora_http::{RequestHeader, ResponseHeader};
use tokio::time::timeout;

use crate::browser::{Site, is_navigation};
use crate::dial::GuestDialer;
use crate::route::Target;
use probe::{Answer, Probe};
pub(crate) use rewrite::{
    OriginForm, localhost, own_origin, restore_allowed_origin, restore_location, set_origin,
};

const MAX_REMEMBERED: usize = 16_384;
const MAX_CALLERS: usize = 16;
/// Another server may have taken the port by then.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(30);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct HostChecks(Mutex<HashMap<(String, u16), Findings>>);

/// What is known of one port's server.
#[derive(Default)]
struct Findings {
    wants_localhost: bool,
    host_probed: Option<Instant>,
    /// By the port of the calling page.
    origins: HashMap<u16, OriginForm>,
    /// With the path, since a server may exempt some from its check.
    origin_probed: Option<(Instant, String)>,
}

/// Whether a response is worth a probe. A program's errors are, only in the usual statuses.
pub(crate) fn may_be_refusal(request: &RequestHeader, response: &ResponseHeader) -> bool {
    let is_browsers = || is_navigation(&request.headers) || request.headers.contains_key("origin");
    Answer::of(response).is_refusal() && (is_usual_refusal(response) || is_browsers())
}

/// How Vite, Django, Jupyter and their like turn down a name.
pub(crate) fn is_usual_refusal(response: &ResponseHeader) -> bool {
    matches!(response.status.as_u16(), 400 | 403 | 421)
}

impl HostChecks {
    pub fn wants_localhost(&self, target: &Target) -> bool {
        self.read(target, |it| it.wants_localhost)
    }

    pub fn origin_form(&self, target: &Target, caller: u16) -> OriginForm {
        let form = self.read(target, |it| it.origins.get(&caller).copied());
        form.unwrap_or_default()
    }

    /// Whether the server wants to be called `localhost`.
    pub async fn examine_host(&self, dialer: &GuestDialer, site: Site<'_>) -> bool {
        let target = site.target;
        if self.wants_localhost(target) {
            return true;
        }
        if self.read(target, |it| it.host_probed.is_some_and(is_recent)) {
            return false;
        }
        let probe = Probe { dialer, site };
        let is_wanted = timeout(PROBE_TIMEOUT, probe.wants_localhost()).await == Ok(Some(true));
        self.update(target, |findings| {
            findings.wants_localhost |= is_wanted;
            findings.host_probed = Some(Instant::now());
        });
        is_wanted
    }

    /// Whether the server refuses `path` to the origin that it was `given`, and takes another.
    pub async fn examine_origin(
        &self,
        dialer: &GuestDialer,
        site: Site<'_>,
        path: &str,
        caller: u16,
        given: OriginForm,
    ) -> bool {
        let target = site.target;
        let is_same = |(when, probed): &(_, String)| is_recent(*when) && probed == path;
        if self.read(target, |it| it.origin_probed.as_ref().is_some_and(is_same)) {
            return false;
        }
        let probe = Probe { dialer, site };
        let found = timeout(PROBE_TIMEOUT, probe.accepted_origin(path, caller, given)).await;
        let accepted = found.ok().flatten();
        let is_other = accepted.is_some_and(|form| form != given);
        self.update(target, |findings| {
            findings.origin_probed = (!is_other).then(|| (Instant::now(), path.into()));
            if findings.origins.len() >= MAX_CALLERS {
                findings.origins.clear();
            }
            findings.origins.extend(accepted.map(|form| (caller, form)));
        });
        is_other
    }

    fn read<T: Default>(&self, target: &Target, read: impl FnOnce(&Findings) -> T) -> T {
        let all = Some(self.0.lock()).filter(|all| !all.is_empty());
        let found = all.and_then(|all| all.get(&(target.id.clone(), target.port)).map(read));
        found.unwrap_or_default()
    }

    fn update(&self, target: &Target, update: impl FnOnce(&mut Findings)) {
        let mut all = self.0.lock();
        if all.len() >= MAX_REMEMBERED {
            all.clear();
        }
        update(all.entry((target.id.clone(), target.port)).or_default());
    }
}

fn is_recent(when: Instant) -> bool {
    when.elapsed() < ASK_AGAIN_AFTER
}
