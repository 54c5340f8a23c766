//! A sandbox's nftables table.
//!
//! It keeps no connection state. Every TCP SYN and every UDP datagram is judged, so a new ruleset
//! cuts off UDP that is already flowing, and a guest cannot fill the host's connection tracker.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use nftables::batch::Batch;
use nftables::expr::MetaKey;
use nftables::schema::{
    Chain, Element, FlushObject, NfCmd, NfListObject, Nftables, Rule, Set, SetFlag, SetType,
    SetTypeValue, Table,
};
use nftables::stmt::{self, Log, Reject, RejectType, SetOp, Statement, TProxy};
use nftables::types::{NfChainPolicy, NfChainType, NfFamily, NfHook, RejectCode};

use super::addresses::{DNS_PORT, Family, GATEWAY_V4, INFO_PORT, RELAY_PORT, VOLUME_PORT};
use super::link::DEVICE;
use super::nft::{
    ACCEPT, DROP, Step, TABLE, Value, any_of, between, destination, field, goto, is, is_not,
    joined, masked, meta, number, port, prefix, protocol, set, source, text,
};
use super::openings::{Opening, set_name};
use super::ranges::{self, Groups};
use crate::KernelPlan;

/// The nflog groups: one for a destination's first refusal in a while, one for its repeats. Each
/// has a buffer of its own, so that a flood of repeats does not crowd out anything new.
pub(super) const FIRST_REFUSALS: u16 = 1;
pub(super) const REPEATED_REFUSALS: u16 = 2;
const REPEAT_SECONDS: u32 = 10;
const MAX_RECENT_REFUSALS: u32 = 4096;

const ENTRY: &str = "from_guest";
const POLICY: &str = "judge";
const RELAY: &str = "to_relay";
const REFUSE: &str = "refuse";
const ANSWER: &str = "answer_refusal";

/// After reassembly, before routing.
const MANGLE_PRIORITY: i32 = -150;
const SYN: u32 = 0x02;
const ACK: u32 = 0x10;

/// Loopback, multicast and the like: no unicast packet from a guest has business there.
const UNDELIVERABLE: [&str; 5] = [
    "0.0.0.0/8",
    "127.0.0.0/8",
    "224.0.0.0/3",
    "::/127",
    "ff00::/8",
];

/// Whether some policy could let a guest's packets reach this address.
pub(crate) fn is_deliverable(address: IpAddr) -> bool {
    let undeliverable = UNDELIVERABLE.iter().filter_map(|range| range.parse().ok());
    let mut closed = undeliverable.chain(Family::BOTH.map(Family::link));
    !closed.any(|range| range.contains(&address))
}

/// A transaction that replaces whatever the namespace had.
pub(super) fn compile(plan: &KernelPlan, openings: &BTreeSet<Opening>) -> Nftables<'static> {
    let mut table = Builder::new();
    table.add_openings(openings);
    table.add_entry_rules();
    table.add_policy_rules(plan);
    table.add_relay_rules();
    table.add_refusal_rules();
    table.0.to_nftables()
}

struct Builder(Batch<'static>);

impl Builder {
    fn new() -> Builder {
        let mut batch = Batch::new();
        batch.add_cmd(NfCmd::Flush(FlushObject::Ruleset(None)));
        batch.add(NfListObject::Table(Table {
            family: NfFamily::INet,
            name: TABLE.into(),
            handle: None,
        }));
        batch.add(NfListObject::Chain(Chain {
            _type: Some(NfChainType::Filter),
            hook: Some(NfHook::Prerouting),
            prio: Some(MANGLE_PRIORITY),
            policy: Some(NfChainPolicy::Drop),
            ..chain(ENTRY)
        }));
        for name in [POLICY, RELAY, REFUSE, ANSWER] {
            batch.add(NfListObject::Chain(chain(name)));
        }
        Builder(batch)
    }

    fn add_openings(&mut self, openings: &BTreeSet<Opening>) {
        for family in Family::BOTH {
            for by_port in [true, false] {
                let set = flow_set(set_name(family, by_port), family, by_port);
                self.0.add(NfListObject::Set(Box::new(set)));
            }
        }
        let mut by_set: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for opening in openings {
            let mut key = vec![prefix(opening.address.into()), number(opening.protocol)];
            key.extend(opening.port.map(number));
            by_set.entry(opening.set()).or_default().push(joined(key));
        }
        for (name, elements) in by_set {
            self.0.add(NfListObject::Element(Element {
                family: NfFamily::INet,
                table: TABLE.into(),
                name: name.into(),
                elem: elements.into(),
            }));
        }
    }

    fn add_entry_rules(&mut self) {
        let mut add = |steps: &[Step]| self.add(ENTRY, steps);
        // The worker shares this namespace, and gets nothing from loopback either.
        add(&[is_not(meta(MetaKey::Iifname), text(DEVICE)), DROP]);
        let icmpv6 = || field("icmpv6", "type");
        add(&[is(icmpv6(), text("nd-neighbor-solicit")), ACCEPT]);
        add(&[is_not(icmpv6(), text("echo-request")), DROP]);
        add(&[is_not(field("icmp", "type"), text("echo-request")), DROP]);
        for family in Family::BOTH {
            add(&[is_not(source(family), text(family.guest())), DROP]);
        }
        for range in UNDELIVERABLE {
            let range: ipnet::IpNet = range.parse().expect("the constants are ranges");
            let family = Family::of(range.addr());
            add(&[is(destination(family), prefix(range)), DROP]);
        }

        // Only a SYN opens anything. Other segments belong to a connection that was admitted or
        // that the gateway made, or else the kernel resets them, as a woken guest needs.
        let flags = masked(field("tcp", "flags"), SYN | ACK);
        add(&[is_not(flags, number(SYN)), ACCEPT]);

        let to_gateway = || is(destination(Family::V4), text(GATEWAY_V4));
        let to_port = |protocol, port: u16| is(field(protocol, "dport"), number(port));
        add(&[to_gateway(), to_port("udp", DNS_PORT), ACCEPT]);
        add(&[to_gateway(), to_port("tcp", DNS_PORT), ACCEPT]);
        add(&[to_gateway(), to_port("tcp", INFO_PORT), goto(RELAY)]);
        add(&[to_gateway(), to_port("tcp", VOLUME_PORT), goto(RELAY)]);
        for family in Family::BOTH {
            add(&[is(destination(family), prefix(family.link())), goto(REFUSE)]);
        }
        for transport in ["tcp", "udp"] {
            let has_port = is_not(field(transport, "dport"), number(0u16));
            add(&[has_port, goto(POLICY)]);
        }
        add(&[goto(REFUSE)]);
    }

    fn add_policy_rules(&mut self, plan: &KernelPlan) {
        self.add_ranges(ranges::at_most(&plan.refuse), REFUSE);
        self.add_ranges(ranges::at_least(&plan.admit), RELAY);
        for family in Family::BOTH {
            for by_port in [true, false] {
                let named = is(flow(family, by_port), set(set_name(family, by_port)));
                self.add(POLICY, [named, goto(RELAY)]);
            }
        }
        self.add(POLICY, [goto(REFUSE)]);
    }

    fn add_ranges(&mut self, groups: Groups, next: &'static str) {
        for (service, ranges) in groups {
            let (first, last) = service.ports;
            let ranges = any_of(ranges.into_iter().map(prefix));
            let steps = [
                is(protocol(), number(service.protocol)),
                is(port(), between(first, last)),
                is(destination(service.family), ranges),
                goto(next),
            ];
            self.add(POLICY, steps);
        }
    }

    fn add_relay_rules(&mut self) {
        for family in Family::BOTH {
            for transport in ["tcp", "udp"] {
                let tproxy = Statement::TProxy(TProxy {
                    family: Some(family.pick("ip", "ip6").into()),
                    addr: Some(family.loopback().to_string().into()),
                    port: RELAY_PORT,
                });
                let in_family = is(meta(MetaKey::Nfproto), text(family.pick("ipv4", "ipv6")));
                let in_transport = is(protocol(), text(transport));
                self.add(RELAY, [in_family, in_transport, tproxy, ACCEPT]);
            }
        }
        // tproxy found no socket: the gateway is gone.
        self.add(RELAY, [goto(ANSWER)]);
    }

    fn add_refusal_rules(&mut self) {
        let log = |group: u16| Statement::Log(Some(Log::new(Some(group.into()))));
        for family in Family::BOTH {
            let recent = family.pick("refused4", "refused6");
            self.0.add(NfListObject::Set(Box::new(Set {
                flags: Some([SetFlag::Timeout].into()),
                timeout: Some(REPEAT_SECONDS),
                gc_interval: Some(REPEAT_SECONDS),
                size: Some(MAX_RECENT_REFUSALS),
                ..flow_set(recent, family, true)
            })));
            let repeated = is(flow(family, true), set(recent));
            self.add(REFUSE, [repeated, log(REPEATED_REFUSALS), goto(ANSWER)]);
            let remember = Statement::Set(stmt::Set {
                op: SetOp::Add,
                elem: flow(family, true),
                set: format!("@{recent}").into(),
            });
            self.add(REFUSE, [remember]);
        }
        self.add(REFUSE, [log(FIRST_REFUSALS), goto(ANSWER)]);

        let reject = |kind, code| Statement::Reject(Some(Reject::new(Some(kind), code)));
        let unreachable = |code| reject(RejectType::ICMPX, Some(code));
        for (transport, answer) in [
            ("tcp", reject(RejectType::TCPReset, None)),
            ("udp", unreachable(RejectCode::PortUnreach)),
        ] {
            self.add(ANSWER, [is(protocol(), text(transport)), answer]);
        }
        self.add(ANSWER, [unreachable(RejectCode::AdminProhibited)]);
    }

    fn add(&mut self, chain: &'static str, steps: impl Into<Vec<Step>>) {
        self.0.add(NfListObject::Rule(Rule {
            family: NfFamily::INet,
            table: TABLE.into(),
            chain: chain.into(),
            expr: steps.into().into(),
            ..Rule::default()
        }));
    }
}

fn chain(name: &'static str) -> Chain<'static> {
    Chain {
        family: NfFamily::INet,
        table: TABLE.into(),
        name: name.into(),
        ..Chain::default()
    }
}

/// A packet's destination address and protocol, and perhaps its port.
fn flow(family: Family, by_port: bool) -> Value {
    let mut parts = vec![destination(family), protocol()];
    parts.extend(by_port.then(port));
    joined(parts)
}

/// A set whose keys are what [`flow`] yields.
fn flow_set(name: &'static str, family: Family, by_port: bool) -> Set<'static> {
    let mut key = vec![
        family.pick(SetType::Ipv4Addr, SetType::Ipv6Addr),
        SetType::InetProto,
    ];
    key.extend(by_port.then_some(SetType::InetService));
    Set {
        family: NfFamily::INet,
        table: TABLE.into(),
        name: name.into(),
        set_type: SetTypeValue::Concatenated(key.into()),
        ..Set::default()
    }
}
