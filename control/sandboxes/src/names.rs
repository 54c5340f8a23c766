//! Ids, tokens, and the names that users choose.

use std::path::Path;

use postern_store::random_bytes;

use crate::{Error, Result};

const ID_LENGTH: usize = 20;
const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";
const MAX_NAME: usize = 63;

/// Owns what the gateway's own admin key makes.
pub const DEFAULT_OWNER: &str = "default";

/// The name under which an owner's sandbox, template, policy or secret is stored.
pub fn qualify(owner: &str, name: &str) -> String {
    match owner {
        DEFAULT_OWNER => name.to_owned(),
        _ => format!("{owner}/{name}"),
    }
}

pub fn owner_and_name(qualified: &str) -> (&str, &str) {
    qualified
        .split_once('/')
        .unwrap_or((DEFAULT_OWNER, qualified))
}

/// 100 random bits that fit a DNS label beside a port.
pub fn new_id() -> String {
    let letter = |byte: u8| char::from(ALPHABET[usize::from(byte) % ALPHABET.len()]);
    random_bytes::<ID_LENGTH>().map(letter).iter().collect()
}

/// Whether [`new_id`] could have named this file.
pub(crate) fn is_named_by_id(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.len() == ID_LENGTH && name.iter().all(|byte| ALPHABET.contains(byte))
}

pub(crate) fn new_token() -> String {
    hex::encode(random_bytes::<32>())
}

/// Names go into URLs, tables and shell commands, so they stay plain.
pub fn check_name(kind: &str, name: &str) -> Result<()> {
    let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    if name.len() <= MAX_NAME
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(plain)
    {
        return Ok(());
    }
    let shown: String = name.chars().take(MAX_NAME + 1).collect();
    Err(Error::Invalid(format!(
        "{shown:?} cannot name a {kind}: use up to {MAX_NAME} letters, digits, '-', '_' or \
         '.', starting with a letter or digit"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_names_pass() {
        for name in ["web", "Task_7.retry-2", &"a".repeat(63)] {
            assert!(check_name("sandbox", name).is_ok(), "{name}");
        }
        for name in ["", "-rf", "..", "a b", "a/b", "é", "a\n", &"a".repeat(64)] {
            assert!(check_name("sandbox", name).is_err(), "{name}");
        }
    }
}
