//! Where a secret may be read from, and sent to.

use postern_broker::SecretSource;
use postern_netpolicy::Hostname;

use crate::{Error, Result};

pub(super) fn check_source(
    source: &SecretSource,
    has_value: bool,
) -> std::result::Result<(), &'static str> {
    let file = match source {
        SecretSource::Store => return Ok(()),
        SecretSource::File { path } => Some(path),
        SecretSource::Vault(vault) => {
            let has_scheme = ["https://", "http://"]
                .iter()
                .any(|scheme| vault.url.starts_with(scheme));
            if !has_scheme || !vault.url.contains("/v1/") || vault.url.contains(['@', '#']) {
                return Err(
                    "write Vault's URL like https://vault.example.com:8200/v1/secret/data/NAME",
                );
            }
            vault.token_file.as_ref()
        }
    };
    match (file, has_value) {
        (Some(path), _) if path.is_relative() => Err("a file's path must be absolute"),
        (Some(_), true) => Err("give a file or a value, not both"),
        (None, false) => Err("Vault needs a token, or a file that holds one"),
        _ => Ok(()),
    }
}

/// A name, or `*.` and a name, spelled as policies spell it.
pub(super) fn canonical(pattern: &str) -> Result<String> {
    let (prefix, name) = match pattern.strip_prefix("*.") {
        Some(suffix) => ("*.", suffix),
        None => ("", pattern),
    };
    match name.parse::<Hostname>() {
        Ok(name) => Ok(format!("{prefix}{name}")),
        Err(_) => Err(Error::Invalid(format!(
            "{pattern:?} is not a host name; write it like api.example.com or *.example.com, \
             with no scheme, port or path"
        ))),
    }
}

pub(super) fn covers(pattern: &str, host: &Hostname) -> bool {
    match pattern.strip_prefix('*') {
        Some(dotted_suffix) => host.as_str().ends_with(dotted_suffix),
        None => host.as_str() == pattern,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_match_as_they_do_in_policies() {
        let covered =
            |pattern, host: &str| covers(&canonical(pattern).unwrap(), &host.parse().unwrap());
        assert!(covered("API.Example.Test.", "api.example.test"));
        assert!(covered("*.example.test", "a.b.example.test"));
        assert!(!covered("*.example.test", "example.test"));
        assert!(!covered("*.example.test", "badexample.test"));
        assert!(!covered("example.test", "a.example.test"));
    }

    #[test]
    fn a_host_is_only_a_name() {
        for pattern in [
            "*",
            "",
            "https://a.example.test",
            "a.example.test:443",
            "a b",
        ] {
            assert!(canonical(pattern).is_err(), "{pattern}");
        }
    }
}
