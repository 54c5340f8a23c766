//! Durations, sizes and pairs as people type them.

use std::time::Duration;

use chrono::{DateTime, NaiveDate, NaiveTime, Utc};
use postern_api::wire::Limit;
use postern_common::size;

#[derive(Clone, Copy)]
pub enum Moment {
    Ago(Duration),
    At(DateTime<Utc>),
}

/// A date alone is its start in UTC, in which all times are printed.
pub fn moment(text: &str) -> Result<Moment, String> {
    let date = || {
        text.parse::<NaiveDate>()
            .map(|it| it.and_time(NaiveTime::MIN).and_utc())
    };
    let time = text
        .parse::<DateTime<Utc>>()
        .or_else(|_| date())
        .map(Moment::At);
    time.or_else(|_| duration(text).map(Moment::Ago)).map_err(|_| "give how long ago, such as 10m or 7d, a date such as 2027-01-31, or a time with its zone".into())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        // The parser reads `10M` as ten months.
        Ok(duration) if !duration.is_zero() && !text.contains('M') => Ok(duration),
        _ => Err("give a time above zero with its unit, such as 30s, 10m or 14d".into()),
    }
}

pub fn duration_or_never(text: &str) -> Result<Option<Duration>, String> {
    if text == "never" {
        return Ok(None);
    }
    let duration = duration(text)?;
    whole_seconds(duration).map_err(|problem| problem + "; say never")?;
    Ok(Some(duration))
}

/// Rounded up to whole seconds, which is what the API takes.
pub fn limit(text: &str) -> Result<Limit, String> {
    match duration_or_never(text)? {
        Some(duration) => whole_seconds(duration).map(Limit::Seconds),
        None => Ok(Limit::NEVER),
    }
}

pub fn seconds(text: &str) -> Result<u32, String> {
    whole_seconds(duration(text)?)
}

fn whole_seconds(duration: Duration) -> Result<u32, String> {
    let seconds = duration.as_nanos().div_ceil(1_000_000_000);
    u32::try_from(seconds).map_err(|_| "that is too long".into())
}

pub fn mebibytes(text: &str) -> Result<u32, String> {
    // A number without a unit could be meant as mebibytes, and terabytes are a slip.
    let bytes = size::parse(text).filter(|_| text.to_ascii_lowercase().contains(['k', 'm', 'g']));
    let whole = bytes.filter(|bytes| bytes.is_multiple_of(1 << 20));
    match whole.map(|bytes| u32::try_from(bytes >> 20)) {
        Some(Ok(mebibytes @ 1..)) => Ok(mebibytes),
        _ => Err("give whole mebibytes with a unit, such as 512M or 4G".into()),
    }
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err("write it as KEY=VALUE".into()),
    }
}

pub fn show_bytes(bytes: u64) -> String {
    let units = [("G", 1_u64 << 30), ("M", 1 << 20), ("K", 1 << 10)];
    match units.into_iter().find(|(_, size)| bytes >= *size) {
        Some((unit, size)) => format!("{:.1}{unit}", bytes as f64 / size as f64).replace(".0", ""),
        None => format!("{bytes}B"),
    }
}

pub fn show_mebibytes(mebibytes: u32) -> String {
    show_bytes(u64::from(mebibytes) << 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_need_a_unit() {
        for (text, size) in [("512M", 512), ("4G", 4096), ("1.5gb", 1536), ("2GiB", 2048)] {
            assert_eq!(mebibytes(text), Ok(size));
        }
        for text in ["512", "", "G", "-1G", "0M", "0.1M", "infG", "4T"] {
            assert!(mebibytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_need_a_unit_that_cannot_be_misread() {
        assert_eq!(duration("14d"), Ok(Duration::from_secs(14 * 86_400)));
        assert!(matches!(limit("1500ms"), Ok(Limit::Seconds(2))));
        assert_eq!(seconds("1us"), Ok(1));
        for text in ["30", "0s", "10M", "soon"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
