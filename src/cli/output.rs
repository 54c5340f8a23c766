//! Printing results. Text that came from a guest or another user stays text.

use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;

use anyhow::Result;
use chrono::{DateTime, SecondsFormat, Utc};
use serde::Serialize;

#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// Stdout was closed, as by `| head`. That is no error to report.
#[derive(Debug, thiserror::Error)]
#[error("the reader of stdout has gone")]
pub struct ReaderGone;

pub fn write_all(mut stream: impl Write, bytes: &[u8]) -> Result<()> {
    match stream.write_all(bytes).and_then(|()| stream.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        written => Ok(written?),
    }
}

pub fn print(text: impl std::fmt::Display) -> Result<()> {
    let text = harmless(&text.to_string());
    let line = format!("{}\n", text.trim_end_matches('\n'));
    write_all(std::io::stdout().lock(), line.as_bytes())
}

/// A list from the API, with its fields named as `ls --json` names a sandbox's.
pub fn print_listing(items: &[impl Serialize]) -> Result<()> {
    let rename = |(field, value): (String, serde_json::Value)| {
        let field = match field.as_str() {
            "cpuCount" => "cpus".into(),
            "memoryMB" => "memory_mib".into(),
            "diskSizeMB" => "disk_mib".into(),
            other => other.trim_end_matches("At").replace("Bytes", "_bytes"),
        };
        (field, value)
    };
    let items: Vec<serde_json::Map<_, _>> = serde_json::from_value(serde_json::to_value(items)?)?;
    let renamed = |item: serde_json::Map<_, _>| item.into_iter().map(rename).collect();
    print_json(&Vec::<serde_json::Map<_, _>>::from_iter(
        items.into_iter().map(renamed),
    ))
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(value)? + "\n";
    write_all(std::io::stdout().lock(), json.as_bytes())
}

pub fn print_table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> Result<()> {
    let rows = rows.into_iter().map(|row| row.map(|cell| one_line(&cell)));
    let rows: Vec<_> = std::iter::once(header.map(str::to_owned))
        .chain(rows)
        .collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    for row in &rows {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        print(cells.collect::<String>().trim_end())?;
    }
    Ok(())
}

/// Spells out the characters that would steer a terminal. Lines and tabs stay.
pub fn harmless(text: &str) -> String {
    let reorders = |c: char| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match (c.is_control() && !matches!(c, '\n' | '\t')) || reorders(c) {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    shown
}

pub fn one_line(text: &str) -> String {
    harmless(text).replace('\n', "\\n").replace('\t', "\\t")
}

/// Columns and rows.
pub fn terminal_size(terminal: impl AsRawFd) -> (u16, u16) {
    let mut size = libc::winsize {
        ws_row: 0,
        ws_col: 0,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: the request writes one winsize, which outlives the call.
    unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCGWINSZ, &mut size) };
    match (size.ws_col, size.ws_row) {
        (0, _) | (_, 0) => (80, 24),
        known => known,
    }
}

pub fn time(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_are_spelled_out() {
        assert_eq!(harmless("a\x1b[2J\u{202e}é\n"), "a\\u{1b}[2J\\u{202e}é\n");
        assert_eq!(one_line("a\r\nb"), "a\\r\\nb");
    }
}
