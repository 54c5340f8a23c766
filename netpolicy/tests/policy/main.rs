//! The policy language, the decision and the tools, through the crate's public API.

mod addresses;
mod asking;
mod calls;
mod credentials;
mod decisions;
mod errors;
mod git;
mod includes;
mod limits;
mod memory;
mod minted;
mod model;
mod properties;
mod providers;
mod requests;
mod shipped;
mod spellings;
mod stored;
mod tools;
mod warnings;
mod wildcards;

use std::sync::Arc;

use chrono::{DateTime, Utc};
use postern_netpolicy::{Denial, Permit, Policy, Rules, Target};

fn now() -> DateTime<Utc> {
    "2030-01-01T00:00:00Z".parse().unwrap()
}

#[track_caller]
fn policy(text: &str) -> Policy {
    match Policy::parse("policy.yaml", text.as_bytes()) {
        Ok(policy) => policy,
        Err(error) => panic!("{error}\nin:\n{text}"),
    }
}

#[track_caller]
fn rules(text: &str) -> Rules {
    policy(text).into()
}

#[track_caller]
fn under_ceiling(text: &str, ceiling: &str) -> Rules {
    Rules::new(Arc::new(policy(text)), Some(Arc::new(policy(ceiling))))
}

#[track_caller]
fn refusal(bytes: impl AsRef<[u8]>) -> String {
    Policy::parse("policy.yaml", bytes.as_ref())
        .expect_err(&String::from_utf8_lossy(bytes.as_ref()))
        .to_string()
}

/// A target in its text form, optionally followed by ` at ADDRESS`.
#[track_caller]
fn target(text: &str) -> Target {
    match text.split_once(" at ") {
        Some((text, address)) => {
            target(text).at(address.parse::<std::net::IpAddr>().unwrap().into())
        }
        None => text.parse().unwrap(),
    }
}

#[track_caller]
fn decide(rules: &Rules, text: &str) -> Result<Permit, Denial> {
    rules.decide(&target(text), now())
}

#[track_caller]
fn assert_verdicts(rules: &Rules, allowed: &[&str], denied: &[&str]) {
    for (texts, expected) in [(allowed, true), (denied, false)] {
        for text in texts {
            let decision = decide(rules, text);
            assert_eq!(decision.is_ok(), expected, "{text}: {decision:?}");
        }
    }
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}
