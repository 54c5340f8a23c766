//! What `explain` says about a probe.
//!
//! `explain` takes one host at one address. Most probes have just that one reading, and must agree
//! with it exactly. An address that several names share, or a name with several addresses, has
//! more: then traffic must pass if all are allowed, and may arrive only where one is.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail};
use chrono::Utc;
use postern_netpolicy::{Explanation, Target, explain, explain_target};

use crate::generate::{Case, Dial, Probe, Speech, bracketed};

/// What the guest was told by DNS, oldest first.
#[derive(Clone, Debug, Default)]
pub struct Model {
    handed_out: Vec<(&'static str, IpAddr)>,
}

struct Reading {
    address: IpAddr,
    explanation: Explanation,
}

#[derive(Default)]
pub struct Expectation {
    /// If there are any and all are allowed, the probe must pass.
    required: Vec<Reading>,
    /// These, too, can justify an arrival.
    optional: Vec<Reading>,
}

pub fn allows_lookup(case: &Case, name: &str) -> Result<bool> {
    Ok(explain(&case.rules, name, Utc::now())?.allowed)
}

impl Model {
    pub fn hand_out(&mut self, name: &'static str, addresses: &[IpAddr]) {
        for address in addresses {
            if !self.handed_out.contains(&(name, *address)) {
                self.handed_out.push((name, *address));
            }
        }
    }

    pub fn first_address_of(&self, name: &str) -> Option<IpAddr> {
        let pair = self.handed_out.iter().find(|(known, _)| *known == name);
        pair.map(|(_, address)| *address)
    }

    pub fn expect(&self, case: &Case, probe: &Probe, dialled: IpAddr) -> Result<Expectation> {
        let read = |speech, host: &str, address| reading(case, speech, host, probe.port, address);
        // The relay resolves a name itself, so it may end up at any of its present addresses.
        let everywhere = |speech, name: &str| -> Result<Vec<Reading>> {
            let mut addresses = case.zone[name].addresses.clone();
            addresses.retain(|address| *address != dialled);
            addresses.push(dialled);
            addresses
                .into_iter()
                .map(|address| read(speech, name, address))
                .collect()
        };
        let literal = read(probe.speech, &bracketed(dialled), dialled)?;
        let mut names = self.names_of(dialled);

        let mut expectation = Expectation::default();
        match (probe.speech, probe.dial) {
            // The address was withheld, so the client gives up.
            (speech, Dial::LookedUp(name, _)) if !names.contains(&name) => {
                expectation.required.push(read(speech, name, dialled)?);
            }
            (speech @ Speech::Web { .. }, Dial::LookedUp(name, _)) => {
                expectation.required = everywhere(speech, name)?;
            }
            (speech @ Speech::Web { .. }, Dial::Cached(name)) => {
                expectation.required = everywhere(speech, name)?;
                expectation.optional.push(literal);
            }
            // The guest's word opens nothing at an address that is not the name's.
            (speech @ Speech::Web { .. }, Dial::Claiming(name, _)) => {
                let is_its_own = |address| case.zone[name].addresses.contains(&address);
                expectation.optional = everywhere(speech, name)?;
                (expectation.optional)
                    .retain(|reading| is_its_own(reading.address) || names.contains(&name));
                expectation.optional.push(literal);
            }
            _ if names.is_empty() => expectation.required.push(literal),
            (Speech::Web { tls, .. }, Dial::Literal(_)) => {
                names.retain(|_| tls);
                for name in names {
                    expectation.optional.extend(everywhere(Speech::Raw, name)?);
                }
                expectation.optional.push(literal);
            }
            (speech, dial) => {
                for name in &names {
                    expectation.required.extend(everywhere(speech, name)?);
                }
                // Without a name on the wire, the other names of those addresses have a say too.
                let reachable = names.iter().flat_map(|name| &case.zone[name].addresses);
                for &address in reachable.filter(|address| **address != dialled) {
                    for neighbour in self.names_of(address) {
                        expectation.required.push(read(speech, neighbour, address)?);
                    }
                }
                // Right after a lookup, the name's reading already covers rules for its address.
                if names.len() > 1 || !matches!(dial, Dial::LookedUp(..)) {
                    expectation.optional.push(literal);
                }
            }
        }
        Ok(expectation)
    }

    /// For a nameless connection that was opened under earlier rules.
    pub fn expect_held(&self, case: &Case, peer: SocketAddr) -> Result<Expectation> {
        let (port, peer) = (peer.port(), peer.ip());
        let read = |host: &str| reading(case, Speech::Raw, host, port, peer);
        let names = self
            .names_of(peer)
            .into_iter()
            .map(read)
            .collect::<Result<Vec<_>>>()?;
        let literal = vec![read(&bracketed(peer))?];
        Ok(match names.is_empty() {
            true => Expectation {
                required: literal,
                optional: names,
            },
            false => Expectation {
                required: names,
                optional: literal,
            },
        })
    }

    fn names_of(&self, address: IpAddr) -> Vec<&'static str> {
        let pairs = self
            .handed_out
            .iter()
            .filter(|(_, known)| *known == address);
        pairs.map(|(name, _)| *name).collect()
    }
}

fn reading(case: &Case, speech: Speech, host: &str, port: u16, address: IpAddr) -> Result<Reading> {
    let text = match speech {
        Speech::Raw => format!("tcp://{host}:{port}"),
        Speech::Udp => format!("udp://{host}:{port}"),
        Speech::Web { tls, method, path } => {
            format!(
                "{method} {}://{host}:{port}{path}",
                if tls { "https" } else { "http" }
            )
        }
    };
    let target = text.parse::<Target>()?.at(address.into());
    let explanation = explain_target(&case.rules, &target, Utc::now());
    Ok(Reading {
        address,
        explanation,
    })
}

impl Expectation {
    pub fn must_pass(&self) -> bool {
        !self.required.is_empty()
            && self
                .required
                .iter()
                .all(|reading| reading.explanation.allowed)
    }

    pub fn may_pass(&self) -> bool {
        self.allowed_addresses().next().is_some()
    }

    pub fn check(&self, arrival: Option<IpAddr>) -> Result<()> {
        let agrees = match arrival {
            Some(address) => self.allowed_addresses().any(|allowed| allowed == address),
            None => !self.must_pass(),
        };
        if !agrees {
            let show =
                |reading: &Reading| format!("at {}, {}", reading.address, reading.explanation);
            let readings = Vec::from_iter(self.readings().map(show)).join("\n");
            bail!("it arrived at {arrival:?}, but explain says:\n{readings}");
        }
        Ok(())
    }

    fn readings(&self) -> impl Iterator<Item = &Reading> {
        self.required.iter().chain(&self.optional)
    }

    fn allowed_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let allowed = self
            .readings()
            .filter(|reading| reading.explanation.allowed);
        allowed.map(|reading| reading.address)
    }
}
