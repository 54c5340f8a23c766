//! The coarse copy of the rules that the packet filter enforces.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use chrono::{DateTime, Utc};
use ipnet::IpNet;

use super::Rules;
use crate::address::PUBLIC_RANGES;
use crate::host::Hostname;
use crate::language::{Action, HostPattern, Policy, Ports, Rule};
use crate::target::Protocol;

const PROTOCOLS: [Protocol; 2] = [Protocol::Tcp, Protocol::Udp];
/// Past this many port ranges on one address range, the relay alone draws the finer lines.
const MAX_PORT_RANGES: usize = 32;

/// May admit more than [`Rules::decide`], never less. No two entries of one list overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KernelPlan {
    /// Goes to the relay, as do the addresses handed out for names.
    pub admit: Vec<(IpNet, Protocol, RangeInclusive<u16>)>,
    /// Is rejected at once, even if admitted.
    pub refuse: Vec<(IpNet, Protocol, RangeInclusive<u16>)>,
}

type PortsByRange = BTreeMap<IpNet, Vec<RangeInclusive<u16>>>;

impl Rules {
    pub fn kernel_plan(&self, now: DateTime<Utc>) -> KernelPlan {
        let gate = self.gate();
        let mut plan = KernelPlan::default();
        for protocol in PROTOCOLS {
            let rules = self.gate_with_grants().flat_map(|policy| &policy.rules);
            let mut admitted = by_range(rules.filter(|it| admits(it, protocol, now)));
            if is_open(gate) {
                for range in PUBLIC_RANGES.iter() {
                    admitted.insert(*range, Ports::all().ranges().collect());
                }
            }
            let widen = |ports: Ports| [ports.first()..=ports.last()].into_iter().collect();
            plan.admit.extend(disjoint(admitted, protocol, widen));

            let rules = self.policies().flat_map(|policy| &policy.rules);
            let refused = by_range(rules.filter(|it| refuses(it, protocol, now)));
            let shorten = |ports: Ports| ports.ranges().take(MAX_PORT_RANGES).collect();
            plan.refuse.extend(disjoint(refused, protocol, shorten));
        }
        plan
    }

    /// What an address handed out for this name opens, on top of the plan. No two entries overlap.
    pub fn ports_for(
        &self,
        name: &Hostname,
        now: DateTime<Utc>,
    ) -> Vec<(Protocol, RangeInclusive<u16>)> {
        let mut open = Vec::new();
        for protocol in PROTOCOLS {
            let rules = self
                .gate_with_grants()
                .flat_map(|it| rules_naming(it, name));
            let allows = rules.filter(|it| admits(it, protocol, now));
            let allowed: Ports = allows.flat_map(|rule| rule.ports.ranges()).collect();
            let rules = self.policies().flat_map(|it| rules_naming(it, name));
            let denies = rules.filter(|it| refuses(it, protocol, now));
            let denied: Ports = denies.flat_map(|rule| rule.ports.ranges()).collect();
            let left = allowed.without(&denied);
            open.extend(left.ranges().map(|ports| (protocol, ports)));
        }
        open
    }

    /// Traffic needs both the policy and the ceiling, so either one's allow rules bound it.
    fn gate(&self) -> &Policy {
        self.policies()
            .find(|policy| !is_open(policy))
            .unwrap_or(&self.policy)
    }

    fn gate_with_grants(&self) -> impl Iterator<Item = &Policy> {
        std::iter::once(self.gate()).chain(self.grants.as_deref())
    }
}

/// What waits for a person does so in the relay.
fn is_open(policy: &Policy) -> bool {
    policy.passes_by_default() || policy.default_action() == Action::Ask
}

fn admits(rule: &Rule, protocol: Protocol, now: DateTime<Utc>) -> bool {
    rule.allows() && rule.is_live(now) && rule.has_protocol(protocol)
}

/// The kernel cannot read requests, so HTTP rules are left to the relay.
fn refuses(rule: &Rule, protocol: Protocol, now: DateTime<Utc>) -> bool {
    !rule.allows() && !rule.is_http() && rule.is_live(now) && rule.has_protocol(protocol)
}

fn rules_naming<'a>(policy: &'a Policy, name: &'a Hostname) -> impl Iterator<Item = &'a Rule> {
    policy.rules_in(policy.index.for_name(name))
}

fn by_range<'a>(rules: impl Iterator<Item = &'a Rule>) -> PortsByRange {
    let mut ranges = PortsByRange::new();
    for rule in rules {
        if let HostPattern::Range(range) = rule.hosts() {
            let ports = ranges.entry(*range).or_default();
            ports.extend(rule.ports.ranges());
        }
    }
    ranges
}

/// Takes from each range the ports of the ranges around it: nftables refuses overlapping elements.
fn disjoint(
    ranges: PortsByRange,
    protocol: Protocol,
    coarsen: impl Fn(Ports) -> Ports,
) -> Vec<(IpNet, Protocol, RangeInclusive<u16>)> {
    let mut entries = Vec::new();
    let mut around: Vec<(IpNet, Ports)> = Vec::new();
    for (range, ports) in ranges {
        let is_apart = |(outer, _): &mut (IpNet, Ports)| !outer.contains(&range);
        while around.pop_if(is_apart).is_some() {}
        let mut ports: Ports = ports.into_iter().collect();
        if ports.ranges().len() > MAX_PORT_RANGES {
            ports = coarsen(ports);
        }
        let own = around
            .iter()
            .fold(ports, |ports, (_, taken)| ports.without(taken));
        entries.extend(own.ranges().map(|ports| (range, protocol, ports)));
        around.push((range, own));
    }
    entries
}
