//! Turns what the relay knows about some traffic into questions for the policy.

use std::net::SocketAddr;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use postern_netpolicy::{
    Approval, Credential, Denial, Destination, Hostname, NameSource, Operation, Permit, Protocol,
    Rules, Target, is_stand_in,
};

use super::{Reason, Refusal};

/// Everything needed to judge some traffic, now and again under later rules.
#[derive(Clone)]
pub(crate) struct Claim {
    /// What the guest asked for. Its address is left empty.
    pub target: Target,
    pub address: Destination,
    pub provenance: Provenance,
    /// The names that `address` was handed out for, newest first.
    pub neighbours: Arc<[Hostname]>,
    pub visibility: Visibility,
    /// The refs or calls of a request after the one in `target`. All must be admitted.
    pub other_operations: Arc<[Operation]>,
    /// Whether the request was searched for calls.
    pub is_read: bool,
    /// What a person has admitted of this traffic, once.
    pub approvals: Arc<[Approval]>,
}

/// Where a claim's address comes from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Provenance {
    /// The guest dialled it; the relay may yet go elsewhere.
    Dialled,
    /// The guest dialled it and the relay goes there.
    Followed,
    /// The relay looked the name up.
    Resolved,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Visibility {
    /// Every request is judged.
    Inspected,
    /// Bytes are copied unread.
    Opaque,
    /// Likewise, after the gateway has logged in to a database.
    Login,
}

#[derive(Clone)]
pub(crate) struct Admission {
    pub permit: Permit,
    /// The question that the permit answers.
    pub target: Target,
    pub route: Route,
}

#[derive(Clone)]
pub(crate) enum Route {
    /// A name admitted the traffic, so only that name's addresses may be dialled.
    Name(Hostname),
    /// The claim's own address is admitted.
    Address,
    /// So is the name that it was handed out for. The guest cannot tell that an address is
    /// unreachable, so that name's others are tried next.
    AddressThenName(Hostname),
}

impl Claim {
    pub fn port(&self) -> u16 {
        self.target.port().map_or(0, |(_, port)| port)
    }

    /// The name that leads to the claim's address, for a proxy that is asked by name.
    pub fn dialled_name(&self) -> Option<&Hostname> {
        match self.target.name() {
            Some(name) => self.neighbours.contains(name).then_some(name),
            None if self.provenance == Provenance::Resolved || is_stand_in(self.address.ip) => {
                self.neighbours.first()
            }
            None => None,
        }
    }

    /// The sandbox for which the claim's address stands in.
    pub fn peer(&self) -> Option<&str> {
        self.dialled_name()?
            .peer()
            .filter(|_| is_stand_in(self.address.ip))
    }

    /// The connection that carries this claim's request.
    pub fn carrier(&self) -> Claim {
        let source = match self.target {
            Target::Request { tls: false, .. } => NameSource::HostHeader,
            _ => NameSource::Sni,
        };
        let name = self.target.name().map(|name| (name.clone(), source));
        Claim {
            target: self.connection(name),
            other_operations: Arc::default(),
            ..self.clone()
        }
    }

    /// The same request, sent over a connection that was opened for `carrier`.
    pub fn over(&self, carrier: &Claim) -> Claim {
        Claim {
            address: carrier.address,
            provenance: carrier.provenance,
            neighbours: carrier.neighbours.clone(),
            ..self.clone()
        }
    }

    /// The same request, with these in its body.
    pub fn performing(&self, operations: &[Operation]) -> Claim {
        let first = operations.iter().take(1).cloned();
        Claim {
            target: first.fold(self.target.clone(), Target::performing),
            other_operations: operations.get(1..).unwrap_or_default().into(),
            ..self.clone()
        }
    }

    /// The credential that goes out with this traffic.
    pub(super) fn credential_under<'a>(&self, permit: &'a Permit) -> Option<&'a Credential> {
        let is_https = matches!(self.target, Target::Request { tls: true, .. });
        (permit.credential()).filter(|_| is_https || self.visibility == Visibility::Login)
    }

    pub(super) fn judge(
        &self,
        rules: &Rules,
        own_listeners: &[SocketAddr],
        now: DateTime<Utc>,
    ) -> Result<Admission, Refusal> {
        let evaluate = |claim: &Claim| {
            let evaluation = Evaluation { claim, rules, now };
            match claim.target.name() {
                Some(name) => evaluation.named(name),
                None => evaluation.nameless(),
            }
        };
        // A rule may have come while the request, or its WebSocket, was under way.
        if !self.is_read && !rules.dialects_at(&self.target, now).is_empty() {
            return Err(Refusal::new(Reason::UnreadableCall(
                "it began before the rule for its endpoint did".into(),
            )));
        }
        let mut verdict = evaluate(self);
        for operation in self.other_operations.iter() {
            verdict = match (
                verdict,
                evaluate(&self.performing(std::slice::from_ref(operation))),
            ) {
                (Ok(admission), Ok(other)) => admission.joined(other),
                // Nobody is asked about a request of which some part is denied.
                (Err(refusal), _) | (_, Err(refusal)) if !refusal.is_question() => {
                    return Err(refusal);
                }
                (Err(question), _) | (_, Err(question)) => Err(question),
            };
        }
        let admission = verdict?;
        if self.provenance != Provenance::Dialled
            && reaches_listener(self.address, self.port(), own_listeners)
        {
            return Err(Refusal::new(Reason::OwnListener));
        }
        Ok(admission)
    }

    /// The name inside QUIC goes unread, so it passes only where names play no part.
    pub(super) fn allows_quic(&self, rules: &Rules, now: DateTime<Utc>) -> bool {
        let evaluation = Evaluation {
            claim: self,
            rules,
            now,
        };
        // The policy knows whether it restricts names, and says so for QUIC's usual port.
        let usual = evaluation.decide(&connection_to(Protocol::Udp, None, 443).at(self.address));
        let names_matter = usual.is_err_and(|refusal| refusal.denial() == Some(&Denial::Quic));
        (evaluation.address_alone()).is_ok_and(|permit| !names_matter || permit.rule() != "default")
    }

    fn connection(&self, name: Option<(Hostname, NameSource)>) -> Target {
        let protocol = match self.target {
            Target::Connection { protocol, .. } => protocol,
            _ => Protocol::Tcp,
        };
        connection_to(protocol, name, self.port())
    }
}

impl Admission {
    fn joined(self, other: Admission) -> Result<Admission, Refusal> {
        let mixed = Refusal::under(&other.permit, Reason::MixedCredentials).about(other.target);
        let permit = self.permit.joined(other.permit).ok_or(mixed)?;
        Ok(Admission { permit, ..self })
    }
}

pub(crate) fn reaches_listener(address: Destination, port: u16, listeners: &[SocketAddr]) -> bool {
    let Destination { ip, host_owned } = address;
    let is_local = host_owned || ip.is_loopback();
    listeners.iter().any(|listener| {
        let bound = listener.ip().to_canonical();
        listener.port() == port
            && (bound == ip || ip.is_unspecified() || (bound.is_unspecified() && is_local))
    })
}

struct Evaluation<'a> {
    claim: &'a Claim,
    rules: &'a Rules,
    now: DateTime<Utc>,
}

impl Evaluation<'_> {
    fn named(&self, name: &Hostname) -> Result<Admission, Refusal> {
        let claim = self.claim;
        let at_address = || self.admit(claim.target.clone().at(claim.address), Route::Address);
        if claim.provenance == Provenance::Resolved {
            return at_address();
        }
        let by_name = self.admit(claim.target.clone(), Route::Name(name.clone()));
        if self.is_at_stand_in() {
            return by_name;
        }
        // By the time the name is resolved again, it is too late to wait.
        if by_name.is_ok()
            && self.rules.asks_by_address()
            && claim.neighbours.contains(name)
            && let Err(refusal) = at_address()
            && refusal.is_question()
        {
            return Err(refusal);
        }
        if let Ok(admission) = &by_name
            && claim.provenance == Provenance::Dialled
        {
            let has_rule = admission.permit.needs_inspection() || self.rules.has_rule_for(name);
            if has_rule || self.address_alone().is_err() {
                return by_name;
            }
            if claim.neighbours.contains(name) {
                let route = Route::AddressThenName(name.clone());
                return by_name.map(|admission| Admission { route, ..admission });
            }
        }
        // From here on the address is the guest's choice, for which its word is not enough.
        if !claim.neighbours.contains(name) {
            if let Err(refusal) = self.address_alone() {
                return by_name.and(Err(refusal));
            }
            self.consult_neighbours()?;
        }
        at_address()
    }

    fn nameless(&self) -> Result<Admission, Refusal> {
        let claim = self.claim;
        if let (true, Visibility::Opaque, Some(name)) = (
            self.is_at_stand_in(),
            claim.visibility,
            claim.neighbours.first(),
        ) {
            let inferred = claim.connection(Some((name.clone(), NameSource::Dns)));
            return self.admit(inferred, Route::Name(name.clone()));
        }
        self.consult_neighbours()?;
        let by_address = self.admit(claim.target.clone().at(claim.address), Route::Address);
        if claim.visibility == Visibility::Inspected {
            return by_address;
        }
        if let Err(refusal) = &by_address
            && matches!(refusal.reason(), Reason::NeedsInspection)
        {
            return by_address;
        }
        let by_names = claim.neighbours.iter().map(|name| {
            let inferred = claim.connection(Some((name.clone(), NameSource::Dns)));
            let route = match by_address {
                Ok(_) => Route::Address,
                Err(_) => Route::Name(name.clone()),
            };
            self.admit(inferred.at(claim.address), route)
        });
        // Among equals the first wins, so the log shows a name where there is one.
        let best = by_names
            .chain([by_address.clone()])
            .min_by_key(|answer| match answer {
                Ok(admission) => u8::from(admission.permit.observed()),
                Err(_) => 2,
            });
        best.unwrap_or(by_address)
    }

    /// No rule for addresses may admit it then, or a name would go upstream that none allows.
    fn is_at_stand_in(&self) -> bool {
        self.claim.provenance == Provenance::Dialled && is_stand_in(self.claim.address.ip)
    }

    fn address_alone(&self) -> Result<Permit, Refusal> {
        self.decide(&self.claim.connection(None).at(self.claim.address))
    }

    /// Keeps a guest from escaping a host's rules by going to its address without its name.
    fn consult_neighbours(&self) -> Result<(), Refusal> {
        let claim = self.claim;
        for name in claim.neighbours.iter() {
            let named = claim.connection(Some((name.clone(), NameSource::Sni)));
            let target = named.at(claim.address);
            match self.decide(&target) {
                Ok(permit) if permit.needs_inspection() || permit.login().is_some() => {
                    let reason = Reason::Unnamed(name.clone());
                    return Err(Refusal::under(&permit, reason).about(target));
                }
                Err(refusal) if refusal.is_prohibition() => return Err(refusal),
                _ => {}
            }
        }
        Ok(())
    }

    fn admit(&self, target: Target, route: Route) -> Result<Admission, Refusal> {
        let permit = self.decide(&target)?;
        if permit.needs_inspection() && self.claim.visibility != Visibility::Inspected {
            return Err(Refusal::under(&permit, Reason::NeedsInspection).about(target));
        }
        if permit.login().is_some() && self.claim.visibility != Visibility::Login {
            return Err(Refusal::under(&permit, Reason::NeedsLogin).about(target));
        }
        Ok(Admission {
            permit,
            target,
            route,
        })
    }

    fn decide(&self, target: &Target) -> Result<Permit, Refusal> {
        let decision = self
            .rules
            .decide_approved(target, &self.claim.approvals, self.now);
        decision.map_err(|denial| Refusal::new(Reason::Policy(denial)).about(target.clone()))
    }
}

/// A connection as the policy is asked about it, still without its address.
pub(crate) fn connection_to(
    protocol: Protocol,
    name: Option<(Hostname, NameSource)>,
    port: u16,
) -> Target {
    Target::Connection {
        protocol,
        name,
        address: None,
        port,
        opaque: false,
    }
}
