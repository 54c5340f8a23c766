//! `POLICY` on the command line: a file, a stored policy or a preset.

use std::path::Path;

use anyhow::Result;
use postern_netpolicy::Policy;
use serde_json::value::{RawValue, to_raw_value};

use super::client::{Client, encode};

/// Whether `source` is a path below `folder`, as opposed to a name.
///
/// A preset's name is never a file, so a stray `./none` cannot open a sandbox up. What looks
/// like a path is one even if it is missing, so that a typo is reported as that.
pub fn names_a_file(source: &str, folder: &Path) -> bool {
    let extensions = [".yaml", ".yml", ".json"];
    source.contains('/')
        || extensions
            .iter()
            .any(|extension| source.ends_with(extension))
        || (!Policy::preset_names().contains(&source) && folder.join(source).is_file())
}

/// As the API takes it: a file becomes its document, with includes inlined; a name stays one.
pub fn for_api(source: &str) -> Result<Box<RawValue>> {
    Ok(match names_a_file(source, Path::new("")) {
        true => to_raw_value(&Policy::load(source.as_ref())?.document())?,
        false => to_raw_value(source)?,
    })
}

/// Asks the gateway only for a stored policy.
pub async fn load(source: &str) -> Result<Policy> {
    if names_a_file(source, Path::new("")) {
        return Ok(Policy::load(source.as_ref())?);
    }
    if let Some(preset) = Policy::preset(source) {
        return Ok(preset);
    }
    let Ok(client) = Client::from_environment() else {
        // Without a gateway it can only be a missing file.
        return Ok(Policy::load(source.as_ref())?);
    };
    let document: Box<RawValue> = client.get(&format!("/policies/{}", encode(source))).await?;
    Ok(Policy::restore(source, document.get().into())?)
}
