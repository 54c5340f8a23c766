//! Fills a sandbox's namespace: link, sockets and rules. It runs on a thread inside.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;

use netlink_sys::Socket;
use postern_common::once_released;

use super::addresses::{DNS_PORT, Family, GATEWAY_V4};
use super::error::{NetworkError, cannot};
use super::firewall::Firewall;
use super::names::SavedNames;
use super::namespace::Namespace;
use super::ruleset::{FIRST_REFUSALS, REPEATED_REFUSALS};
use super::sockets::Endpoint;
use super::{link, refusals};
use crate::{KernelPlan, Rules};

pub(super) enum Device {
    Tap,
    VethTo(Namespace),
    /// Made ahead with the sockets and the rules: a tap, or a veth pair to this namespace.
    Spare(Option<Namespace>, LinkDescriptors),
    Existing,
}

pub(super) struct LinkDescriptors {
    pub tap: Option<OwnedFd>,
    pub dns: Endpoint,
    pub relay: Vec<Endpoint>,
    pub refusals: Vec<Socket>,
}

pub(super) fn fill(
    device: Device,
    rules: Arc<Rules>,
    plan: &KernelPlan,
    names: SavedNames,
) -> Result<(LinkDescriptors, Firewall), NetworkError> {
    if let Device::Spare(_, descriptors) = device {
        return Ok((descriptors, Firewall::install(rules, None, names)?));
    }
    let plan = Some(plan);
    if let Device::Existing = device {
        link::check_adoptable().map_err(cannot("adopt the network namespace"))?;
        // The sockets come first: they fail if another gateway still serves this guest.
        let descriptors = once_released(|| open_descriptors(Device::Existing))?;
        return Ok((descriptors, Firewall::install(rules, plan, names)?));
    }
    // No guest is attached yet, so `nft` can run meanwhile. Its thread inherits the namespace.
    thread::scope(|scope| {
        let firewall = thread::Builder::new()
            .spawn_scoped(scope, || Firewall::install(rules, plan, names))
            .map_err(cannot("start a thread"))?;
        let descriptors = open_descriptors(device);
        let firewall = firewall
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok((descriptors?, firewall?))
    })
}

pub(super) fn open_descriptors(device: Device) -> Result<LinkDescriptors, NetworkError> {
    link::tune().map_err(cannot("configure the sandbox's network namespace"))?;
    let tap = match device {
        Device::Tap => Some(link::add_tap().map_err(cannot("create the sandbox's tap"))?),
        Device::VethTo(guest) => {
            link::add_veth(&guest).map_err(cannot("create the sandbox's veth pair"))?;
            None
        }
        Device::Spare(..) | Device::Existing => None,
    };
    let relay = Family::available().iter().copied().map(Endpoint::for_relay);
    let refusals = [FIRST_REFUSALS, REPEATED_REFUSALS]
        .into_iter()
        .map(refusals::subscribe);
    Ok(LinkDescriptors {
        tap,
        dns: Endpoint::bind((GATEWAY_V4, DNS_PORT).into())
            .map_err(cannot("listen for the sandbox's DNS queries"))?,
        relay: relay
            .collect::<io::Result<_>>()
            .map_err(cannot("listen for the sandbox's connections"))?,
        refusals: refusals
            .collect::<io::Result<_>>()
            .map_err(cannot("subscribe to nflog"))?,
    })
}
