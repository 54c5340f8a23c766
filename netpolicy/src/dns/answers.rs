//! Takes out of HTTPS and SVCB records whatever would lead a client around the name rules.

use hickory_proto::rr::RData;
use hickory_proto::rr::rdata::svcb::{SvcParamKey, SvcParamValue};
use hickory_proto::rr::rdata::{HTTPS, SVCB};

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
