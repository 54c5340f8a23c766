//! A record as an event of the Open Cybersecurity Schema Framework.

use serde_json::{Value, json};

use crate::{Host, Layer, Record, Target, Verdict};

const VERSION: &str = "1.6.0";
const NETWORK_CATEGORY: u32 = 4;
const OTHER: u32 = 99;
/// In the order of their ids as activities, from 1.
const METHODS: [&str; 9] = [
    "CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH",
];
const OUTBOUND: u32 = 2;

/// An id, and the schema's caption for it.
type Named = (u32, &'static str);

pub(super) fn event(sequence: u64, record: &Record) -> Value {
    let target = record.to_target();
    let (action, disposition, severity): (Named, Named, Named) = match record.verdict {
        Verdict::Allow => ((1, "Allowed"), (1, "Allowed"), (1, "Informational")),
        Verdict::Deny => ((2, "Denied"), (2, "Blocked"), (2, "Low")),
        Verdict::Observe => ((3, "Observed"), (17, "Logged"), (1, "Informational")),
        Verdict::Ask => ((OTHER, "Asked"), (14, "Delayed"), (1, "Informational")),
    };
    let (class, activity, mut event) = class_of(record, target.as_ref());
    let attribution = record.attribution.as_deref();
    let labels = attribution
        .iter()
        .flat_map(|it| &it.labels)
        .map(|(key, value)| json!({"name": key, "value": value}));
    let name = match record.host() {
        Some(Host::Name(name)) => Some(name.to_string()),
        _ => None,
    };
    let port = target.as_ref().and_then(Target::port);
    let destination = (name.is_some() || record.address.is_some()).then(
        || json!({"hostname": name, "ip": record.address, "port": port.map(|(_, port)| port)}),
    );
    let common = json!({
        "time": record.time.timestamp_millis(),
        "duration": record.duration_ms,
        "category_uid": NETWORK_CATEGORY,
        "category_name": "Network Activity",
        "class_uid": class.0,
        "class_name": class.1,
        "activity_id": activity,
        "type_uid": 100 * class.0 + activity,
        "action_id": action.0,
        "action": action.1,
        "disposition_id": disposition.0,
        "disposition": disposition.1,
        "severity_id": severity.0,
        "severity": severity.1,
        "message": format!("{} {}", record.verdict, record.target),
        "status_detail": record.outcome,
        "firewall_rule": {"name": record.rule},
        "metadata": {
            "version": VERSION,
            "product": {"name": "Postern", "vendor_name": "Postern", "version": env!("CARGO_PKG_VERSION")},
            "profiles": ["host", "security_control"],
            "uid": format!("{}-{sequence}", record.sandbox),
            "tenant_uid": attribution.map(|it| &it.owner),
            "tags": Vec::from_iter(labels),
        },
        "actor": attribution.map(|it| json!({"user": {"name": it.owner, "uid": it.key}})),
        "src_endpoint": {"uid": record.sandbox, "name": attribution.and_then(|it| it.name.as_ref())},
        "dst_endpoint": destination.filter(|_| record.layer != Layer::Dns),
        "connection_info": port.map(|(protocol, _)| json!({"direction_id": OUTBOUND, "protocol_name": protocol})),
        "traffic": {"bytes_out": record.bytes_up, "bytes_in": record.bytes_down},
        "unmapped": {
            "layer": record.layer,
            "credential": record.credential,
            "secret": record.secret,
            "operation": record.operation,
            "suggestion": record.suggestion,
            "traceparent": record.traceparent,
        },
    });
    if let (Value::Object(own), Value::Object(common)) = (&mut event, common) {
        own.extend(common);
    }
    drop_nulls(&mut event);
    event
}

/// The class, the activity, and the attributes that only this class has.
fn class_of(record: &Record, target: Option<&Target>) -> (Named, u32, Value) {
    match target {
        Some(Target::Lookup(name)) => {
            let answers = record.address.map(|address| [json!({"rdata": address})]);
            (
                (4003, "DNS Activity"),
                1,
                json!({"query": {"hostname": name}, "answers": answers}),
            )
        }
        Some(Target::Request { method, path, .. }) => {
            let known = (1..).zip(METHODS).find(|(_, known)| known == method);
            let url = json!({"url_string": record.target.split(' ').nth(1), "path": path});
            let attributes = json!({
                "http_request": {"http_method": known.map(|(_, method)| method), "url": url},
                "http_response": record.status.map(|code| json!({"code": code})),
            });
            (
                (4002, "HTTP Activity"),
                known.map_or(OTHER, |(id, _)| id),
                attributes,
            )
        }
        _ => {
            let (open, refuse, traffic) = (1, 5, 6);
            let activity = match record.verdict {
                Verdict::Deny => refuse,
                _ if record.bytes_up + record.bytes_down == 0 => open,
                _ => traffic,
            };
            ((4001, "Network Activity"), activity, json!({}))
        }
    }
}

fn drop_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null());
        fields.values_mut().for_each(drop_nulls);
    }
}
