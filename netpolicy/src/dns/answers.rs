//! Takes out of records whatever would lead a client around the relay and its name rules.

use std::net::{Ipv4Addr, Ipv6Addr};

use hickory_proto::rr::RData;
use hickory_proto::rr::rdata::svcb::{SvcParamKey, SvcParamValue};
use hickory_proto::rr::rdata::{HTTPS, SVCB};

/// Internal addresses that no real host has: RFC 7600's dummy, and one beside the sandbox's link.
const STAND_IN_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);
const STAND_IN_V6: Ipv6Addr = Ipv6Addr::new(0xfd70, 0x6f73, 0x7465, 1, 0, 0, 0, 1);

/// A guest would take the host's loopback for its own. The relay dials by name, so any will do.
pub(super) fn dialable(record: RData) -> RData {
    match record {
        RData::A(address) if address.is_loopback() => RData::A(STAND_IN_V4.into()),
        RData::AAAA(address) if address.to_canonical().is_loopback() => {
            RData::AAAA(STAND_IN_V6.into())
        }
        other => other,
    }
}

/// `None` if nothing usable is left. Other types of record pass unchanged.
pub(super) fn without_bypasses(record: RData) -> Option<RData> {
    match record {
        RData::HTTPS(HTTPS(service)) => plain_service(service).map(HTTPS).map(RData::HTTPS),
        RData::SVCB(service) => plain_service(service).map(RData::SVCB),
        other => Some(other),
    }
}

fn plain_service(mut service: SVCB) -> Option<SVCB> {
    service.svc_params.retain_mut(|(_, value)| match value {
        // ECH hides the name that the relay judges.
        SvcParamValue::EchConfigList(_) => false,
        // Addresses are handed out, and admitted, only through A and AAAA records.
        SvcParamValue::Ipv4Hint(_) | SvcParamValue::Ipv6Hint(_) => false,
        SvcParamValue::Alpn(protocols) => {
            protocols.0.retain(|protocol| !runs_on_quic(protocol));
            !protocols.0.is_empty()
        }
        _ => true,
    });

    let kept: Vec<SvcParamKey> = service.svc_params.iter().map(|(key, _)| *key).collect();
    if kept.contains(&SvcParamKey::NoDefaultAlpn) && !kept.contains(&SvcParamKey::Alpn) {
        return None;
    }
    // A record that calls a missing key mandatory is malformed.
    service.svc_params.retain_mut(|(_, value)| match value {
        SvcParamValue::Mandatory(keys) => {
            keys.0.retain(|key| kept.contains(key));
            !keys.0.is_empty()
        }
        _ => true,
    });
    Some(service)
}

fn runs_on_quic(protocol: &str) -> bool {
    protocol == "h3" || protocol == "doq" || protocol.starts_with("h3-")
}
