//! Sizes, counts and instants.

use chrono::{DateTime, Datelike, NaiveDate, SecondsFormat, Utc};

use super::error::Problem;
use crate::text::quoted;

const UNITS: [(&str, u32); 4] = [("T", 40), ("G", 30), ("M", 20), ("K", 10)];

pub(super) fn parse_size(text: &str) -> Result<u64, Problem> {
    let (number, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let unit = unit.trim_start();
    let letter = unit.strip_suffix("iB").unwrap_or(unit);
    let known = UNITS
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(letter));
    let shift = known
        .map(|(_, shift)| *shift)
        .or(matches!(unit, "" | "B").then_some(0));
    let bytes = shift.and_then(|shift| number.parse::<u64>().ok()?.checked_mul(1 << shift));
    bytes.ok_or_else(|| {
        Problem::new(format!("{} is not a size", quoted(text)))
            .help("write whole bytes, or use K, M, G or T (powers of 1024), as in `512K` or `1M`")
    })
}

pub(crate) fn format_size(bytes: u64) -> String {
    let divides = |(_, shift): &&(&str, u32)| bytes != 0 && bytes.trailing_zeros() >= *shift;
    match UNITS.iter().find(divides) {
        Some((unit, shift)) => format!("{}{unit}", bytes >> shift),
        None => bytes.to_string(),
    }
}

pub(super) fn parse_bandwidth(text: &str) -> Result<u64, Problem> {
    match parse_size(text.strip_suffix("/s").unwrap_or(text))? {
        0 => Err(
            Problem::new("a bandwidth of 0 would stall every connection")
                .help("leave `bandwidth` out for no limit"),
        ),
        bytes => Ok(bytes),
    }
}

pub(super) fn parse_connections(text: &str) -> Result<u32, Problem> {
    let count = text.parse::<u16>().ok().filter(|&count| count > 0);
    count.map(u32::from).ok_or_else(|| {
        Problem::new(format!("{} is not a number of connections", quoted(text)))
            .help("write a number from 1 to 65535")
    })
}

pub(super) fn parse_lookups(text: &str) -> Result<u32, Problem> {
    let count = text.parse().ok();
    let count = count.filter(|count| (1..=1_000_000).contains(count));
    count.ok_or_else(|| {
        Problem::new(format!("{} is not a number of lookups", quoted(text)))
            .help("write how many a second, from 1 to 1000000")
    })
}

pub(super) fn parse_instant(text: &str) -> Result<DateTime<Utc>, Problem> {
    let instant = DateTime::parse_from_rfc3339(text)
        .ok()
        .map(|time| time.to_utc());
    instant
        .filter(|time| (0..=9999).contains(&time.year()))
        .ok_or_else(|| {
            let date = text
                .get(..10)
                .filter(|date| date.parse::<NaiveDate>().is_ok());
            let date = date.unwrap_or("2027-01-31");
            Problem::new(format!(
                "{} is not a date with a time and a zone",
                quoted(text)
            ))
            .help(format!(
                "write it like `{date}T00:00:00Z`, or with a zone like `+09:00`"
            ))
        })
}

pub(crate) fn format_instant(instant: DateTime<Utc>) -> String {
    instant.to_rfc3339_opts(SecondsFormat::AutoSi, true)
}
