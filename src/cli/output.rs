//! Printing results. Text that came from a guest or another user stays text.

use std::io::{ErrorKind, Write};

use anyhow::Result;
use chrono::{DateTime, SecondsFormat, Utc};
use postern_common::text::{escape, is_unprintable, multi_line, one_line};
use serde::Serialize;
use serde_json::{Map, Value};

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
    let text = multi_line(&text.to_string());
    let line = format!("{}\n", text.trim_end_matches('\n'));
    write_all(std::io::stdout().lock(), line.as_bytes())
}

/// A list from the API, with its fields named as `ls --json` names a sandbox's.
pub fn print_listing(items: &[impl Serialize]) -> Result<()> {
    print_renamed(serde_json::to_value(items)?)
}

fn print_renamed(items: Value) -> Result<()> {
    let items: Vec<Map<_, _>> = serde_json::from_value(items)?;
    print_json(&Vec::from_iter(items.into_iter().map(renamed)))
}

/// One item of such a list, on one line.
pub fn print_listed_line(item: &impl Serialize) -> Result<()> {
    let item = renamed(serde_json::from_value(serde_json::to_value(item)?)?);
    write_all(
        std::io::stdout().lock(),
        format!("{}\n", Value::Object(item)).as_bytes(),
    )
}

fn renamed(item: Map<String, Value>) -> Map<String, Value> {
    let rename = |(field, value): (String, Value)| {
        let field = match field.as_str() {
            "cpuCount" => "cpus".into(),
            "memoryMB" => "memory_mib".into(),
            "diskSizeMB" => "disk_mib".into(),
            other => other.trim_end_matches("At").replace("Bytes", "_bytes"),
        };
        (field, value)
    };
    item.into_iter().map(rename).collect()
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(value)? + "\n";
    write_all(std::io::stdout().lock(), json.as_bytes())
}

pub fn print_table<T, const N: usize>(
    header: [&str; N],
    items: Vec<T>,
    row: impl Fn(T) -> [String; N],
) -> Result<()> {
    print_cells(&header, &Vec::from_iter(items.into_iter().flat_map(row)))
}

/// Not generic, so that it is compiled once for tables of every width.
fn print_cells(header: &[&str], cells: &[String]) -> Result<()> {
    let columns = header.len();
    let header = header.iter().map(|name| name.to_string());
    let cells = Vec::from_iter(header.chain(cells.iter().map(|cell| one_line(cell))));
    let mut widths = vec![0; columns];
    for (index, cell) in cells.iter().enumerate() {
        widths[index % columns] = cell.chars().count().max(widths[index % columns]);
    }
    for row in cells.chunks(columns) {
        let pad = |(cell, &width): (&String, &usize)| format!("{cell:width$}  ");
        print(String::from_iter(row.iter().zip(&widths).map(pad)).trim_end())?;
    }
    Ok(())
}

/// A guest's output. Carriage returns stay, for progress bars; they reach no line but their own.
pub fn for_terminal(text: &str) -> String {
    escape(text, |c| {
        is_unprintable(c) && !matches!(c, '\n' | '\t' | '\r')
    })
}

/// A table's cell for a value that may be absent.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn time(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Secs, true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_are_spelled_out() {
        assert_eq!(multi_line("a\x1b[2J\u{202e}é\n"), "a\\u{1b}[2J\\u{202e}é\n");
        assert_eq!(one_line("a\r\nb"), "a\\r\\nb");
    }
}
