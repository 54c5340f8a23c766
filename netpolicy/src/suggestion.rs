//! The `allow` entry that admits a target. There is none where no entry would work on the wire.

use crate::address::{HOST_ALIAS, is_link_local};
use crate::decision::{DEFAULT_RULE, Denial, Depth};
use crate::git::RECEIVE_PACK;
use crate::host::Host;
use crate::language::{Calls, GitAccess, METHODS, PathPattern};
use crate::network::is_deliverable;
use crate::operation::Operation;
use crate::target::{Protocol, Target, shown_path};
use crate::text::yaml_scalar;

impl Denial {
    /// The entry that would lift this denial of `target`, if one can.
    pub fn suggestion(&self, target: &Target) -> Option<String> {
        let (address, is_narrowed) = match self {
            Denial::Default | Denial::Unnamed { .. } | Denial::Quic => (None, false),
            Denial::Narrowed { .. } | Denial::Operation { .. } => (None, true),
            Denial::Ask { rule, depth, .. } if **rule == *DEFAULT_RULE => {
                (None, *depth > Depth::Host)
            }
            Denial::Internal {
                address,
                is_narrowed,
            } => (Some(*address), *is_narrowed),
            Denial::Rule { .. }
            | Denial::Ask { .. }
            | Denial::Unread { .. }
            | Denial::NotHttp { .. }
            | Denial::NotPostgres { .. }
            | Denial::Malformed { .. }
            | Denial::Damaged { .. }
            | Denial::Ceiling { .. }
            | Denial::Narrowing { .. } => return None,
        };
        let destination = target.destination().filter(|it| it.is_internal());
        let internal = address.or(destination.map(|it| it.ip));
        // Nobody should be nudged into opening a metadata service.
        if internal.is_some_and(is_link_local) {
            return None;
        }
        let host = target.suggested_rule()?;
        let mut keys = Vec::new();
        if is_narrowed {
            keys.push(target.request_keys()?);
        }
        if internal.is_some() && target.name().is_none_or(|name| name.as_str() != HOST_ALIAS) {
            keys.push("internal: true".into());
        }
        Some(match &keys[..] {
            [] => host,
            keys => format!("{{host: {host}, {}}}", keys.join(", ")),
        })
    }
}

impl Target {
    /// The entry of a grant that answers a question of this depth, if one can be written.
    pub fn grant_entry(&self, depth: Depth) -> Option<String> {
        let host = self.suggested_rule()?;
        if depth == Depth::Host {
            return Some(host);
        }
        // In an entry, a star would stand for other paths too.
        let keys = self.request_keys().filter(|keys| !keys.contains('*'))?;
        Some(format!("{{host: {host}, {keys}}}"))
    }

    /// The one-line entry for this target. It names no method or path, since those would close the
    /// rest of the host.
    pub(crate) fn suggested_rule(&self) -> Option<String> {
        // The name inside QUIC goes unread, so a rule for the name does not let it pass.
        let is_quic = self.name().is_some() && self.port() == Some((Protocol::Udp, 443));
        let endpoint = self
            .endpoint()
            .filter(|_| !is_quic && self.leaves_the_guest())?;
        Some(yaml_scalar(&endpoint))
    }

    /// False for the guest's own loopback and link, whatever a policy says of them.
    pub(crate) fn leaves_the_guest(&self) -> bool {
        match self.host() {
            Some(Host::Name(name)) => !name.is_localhost(),
            Some(Host::Address(address)) => is_deliverable(address),
            None => false,
        }
    }

    /// The keys that admit this request on a host that HTTP rules have narrowed already.
    fn request_keys(&self) -> Option<String> {
        let Target::Request { method, path, .. } = self else {
            return None;
        };
        let path = shown_path(path);
        // A rule for the path of a push would open every branch.
        if path.ends_with(RECEIVE_PACK) {
            let git = GitAccess::for_pushes(&path, &[self.push()?])?;
            return Some(format!("git: {}", git.to_yaml()));
        }
        let path = yaml_scalar(PathPattern::for_request(&path)?.as_str());
        if let Some(Operation::Call(call)) = self.operation() {
            let calls = Calls::of(call.kind().dialect(), [call]);
            return Some(format!("paths: [{path}], {}", calls.to_yaml()));
        }
        (METHODS.contains(&method.as_str()))
            .then(|| format!("methods: [{method}], paths: [{path}]"))
    }
}
