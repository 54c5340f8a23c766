//! Load over HTTP/2, which wrk does not speak.

use std::process::Command;

use crate::SECONDS;
use crate::support::Run;

/// On each connection at once, as a page has for its scripts and images.
const STREAMS: u32 = 8;

/// Returns how many requests were answered. Any failed request ends the benchmark.
pub fn load(mut h2load: Command, at_once: u32, headers: &[&str], url: &str) -> f64 {
    h2load.args(["-t1", "-D", SECONDS, "-m", &STREAMS.to_string()]);
    h2load.args(["-c", &(at_once / STREAMS).to_string()]);
    for header in headers {
        h2load.args(["-H", header]);
    }
    let report = h2load.arg(url).succeed();
    for sign in [
        "Application protocol: h2\n",
        " 0 failed, 0 errored, 0 timeout",
        " 0 3xx, 0 4xx, 0 5xx",
    ] {
        assert!(report.contains(sign), "{report}");
    }
    let (before, _) = report.split_once(" succeeded").expect(&report);
    before.rsplit(' ').next().unwrap().parse().unwrap()
}
