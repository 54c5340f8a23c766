//! The code that reads a guest's bytes, as pure functions for fuzz targets.

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RData;

use crate::Rules;
use crate::dns::filter::{Triage, blocked, triage};
use crate::dns::wire::{Answer, Question, Rejected, Transport};
pub use crate::network::{Attempt, parse_packet};

/// The filter's reply to a datagram, if any, with every allowed name resolving to 192.0.2.1.
pub fn dns_reply(rules: &Rules, query: &[u8]) -> Option<Vec<u8>> {
    let question = match Question::parse(query, Transport::Udp) {
        Ok(question) => question,
        Err(Rejected(reply)) => return reply,
    };
    question.reply(match triage(&question, rules) {
        Triage::Local(answer) => answer,
        Triage::InvalidName => blocked(ResponseCode::NXDomain, &question.spelling()),
        Triage::Denied(_, denial) => blocked(ResponseCode::NXDomain, denial.rule()),
        Triage::Allowed(..) | Triage::Asks(..) => {
            let address = std::net::Ipv4Addr::new(192, 0, 2, 1);
            Answer::with_records(vec![RData::A(address.into())], 1)
        }
    })
}
