//! Targets that stand for all that a pattern matches.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

use crate::git::{RECEIVE_PACK, RefUpdate, full_name};
use crate::host::Host;
use crate::language::{HostPattern, Rule};
use crate::operation::{Call, CallKind, Operation};
use crate::target::Target;

/// A label, method, segment or name that no rule is expected to mention.
pub(super) const UNLISTED: &str = "0unlisted0";

/// A fetch from a pattern of repositories, or a push to a pattern of refs there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GitUse<'a> {
    pub repos: &'a str,
    pub refs: Option<&'a str>,
    pub deletes: bool,
}

impl<'a> GitUse<'a> {
    pub fn all_of(rule: &'a Rule) -> impl Iterator<Item = GitUse<'a>> {
        rule.terms.git.iter().flat_map(|git| {
            git.repos.iter().flat_map(move |repos| {
                let pushes = git.push.iter().map(|refs| Some(refs.as_str()));
                let pushes = pushes.flat_map(|refs| [(refs, false), (refs, true)]);
                let uses = [(None, false)].into_iter().chain(pushes);
                uses.map(move |(refs, deletes)| GitUse {
                    repos,
                    refs,
                    deletes,
                })
            })
        })
    }

    pub fn sample(&self, host: &Host, port: u16) -> Option<Target> {
        let repository = sample_path(Some(self.repos));
        let post = |service| {
            let path = format!("/{repository}/{service}");
            Target::request(port != 80, host.clone(), port, "POST", path)
        };
        let Some(refs) = self.refs else {
            return Some(post("git-upload-pack"));
        };
        let update = RefUpdate::new(&full_name(&sample_path(Some(refs))), self.deletes);
        Some(post(RECEIVE_PACK).performing(Operation::Push(update.ok()?)))
    }
}

pub(super) fn sample_host(pattern: &HostPattern) -> Option<Host> {
    match pattern {
        HostPattern::Range(range) => Some(Host::Address(range.addr())),
        HostPattern::Exact(name) => Some(Host::Name(name.clone())),
        names => names.to_string().replace('*', UNLISTED).parse().ok(),
    }
}

pub(super) fn sample_request(host: &Host, port: u16, method: &str, path: Option<&str>) -> Target {
    Target::request(port != 80, host.clone(), port, method, sample_path(path))
}

pub(super) fn sample_call(kind: CallKind, pattern: &str) -> Option<Operation> {
    Call::new(kind, &pattern.replace('*', UNLISTED))
        .ok()
        .map(Operation::Call)
}

/// The first and last addresses of up to 256 equal parts of the range.
pub(super) fn spread(range: IpNet) -> impl Iterator<Item = IpAddr> {
    let length = (range.prefix_len() + 8).min(range.max_prefix_len());
    let parts = range.subnets(length).into_iter().flatten();
    parts.flat_map(|part| [part.network(), part.broadcast()])
}

fn sample_path(pattern: Option<&str>) -> String {
    let pattern = pattern.unwrap_or("/**").replace("**", "*/*/*/*/*/*/*");
    pattern.replace('*', UNLISTED)
}

/// All ports, cut wherever a rule's begin or end, and around QUIC's.
pub(super) fn port_pieces(rules: &[&Rule]) -> Vec<RangeInclusive<u16>> {
    let ranges = rules.iter().flat_map(|rule| rule.ports.ranges());
    let ranges = ranges.chain([1..=u16::MAX, 443..=443]);
    let starts = ranges.flat_map(|ports| [Some(*ports.start()), ports.end().checked_add(1)]);
    let starts: BTreeSet<u16> = starts.flatten().collect();
    let ends = starts.iter().skip(1).map(|next| next - 1).chain([u16::MAX]);
    let pieces = starts.iter().zip(ends);
    pieces.map(|(&start, end)| start..=end).collect()
}
