//! `postern runs`.

use anyhow::Result;
use serde::Serialize;

use super::record::{self, Record};
use crate::cli::output::{self, Format};

#[derive(Serialize)]
struct Listed {
    name: String,
    place: &'static str,
    branch: Option<String>,
    repository: String,
}

pub fn list(format: Format) -> Result<()> {
    let mut runs = Vec::new();
    for name in record::names() {
        let Some(mut record) = Record::read(&name)? else {
            continue;
        };
        runs.push(Listed {
            name,
            place: if record.vm.is_some() { "vm" } else { "native" },
            branch: record.parts.pop().and_then(|it| Some(it.delivered?.0)),
            repository: record.repository.display().to_string(),
        });
    }
    if format.json {
        return output::print_json(&runs);
    }
    let row = |it: Listed| {
        [
            it.name,
            it.place.into(),
            output::or_dash(it.branch),
            it.repository,
        ]
    };
    output::print_table(["NAME", "PLACE", "BRANCH", "REPOSITORY"], runs, row)
}
