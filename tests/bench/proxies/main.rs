//! The front door, the broker, the relay and the DNS filter, each beside its peers. Needs root.
//!
//! Every contender has one veth link between it and its client or its origin where Postern has one.

mod dns;
mod egress;
mod front_door;
mod h2load;

#[path = "../measure.rs"]
#[allow(dead_code, reason = "other benchmarks use the rest")]
mod measure;
mod peers;
#[path = "../../e2e/support/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod support;
mod wrk;

const ROUNDS: usize = 7;
const SECONDS: &str = "2";

/// A rate that was reached by leaving records out would not count.
fn report_lost_records(gateway: &support::Gateway) {
    let lost = ["queue", "disk"].map(|reason| {
        gateway.metric(&format!(
            "postern_decision_log_dropped_total{{reason=\"{reason}\"}}"
        ))
    });
    println!("  decision records not written: {}", lost[0] + lost[1]);
}

fn main() {
    let parts: [(&str, fn()); 5] = [
        ("door", front_door::http1),
        ("http2", front_door::http2),
        ("broker", egress::brokered),
        ("relay", egress::uninspected),
        ("dns", dns::run),
    ];
    for (name, run) in parts {
        if measure::is_wanted(name) {
            run();
        }
    }
}
