//! The front door, the broker, the relay and the DNS filter, each beside its peers. Needs root.
//!
//! Every contender has one veth link between it and its client or its origin where Postern has one.

use postern_harness::bench::wrk::SECONDS;
use postern_harness::bench::{measure, peers, wrk};
use postern_harness::support;

mod dns;
mod egress;
mod front_door;
mod h2load;

const ROUNDS: usize = 7;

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
    let parts: [(&str, fn()); 6] = [
        ("door", front_door::http1),
        ("http2", front_door::http2),
        ("broker", egress::brokered),
        ("calls", egress::calls),
        ("relay", egress::uninspected),
        ("dns", dns::run),
    ];
    for (name, run) in parts {
        if measure::is_wanted(name) {
            run();
        }
    }
}
