//! `postern env` and `postern prepare`.

use anyhow::{Result, anyhow, bail};
use postern_api::wire;
use postern_templates::{BASE, prepare_image};

use super::client::Client;
use super::{output, shell_trust};
use crate::{home, rootless};

pub async fn print_environment(trust: bool) -> Result<()> {
    let client = Client::from_environment()?;
    let gateway: wire::Gateway = client.get("/gateway").await?;
    let variables = [
        ("POSTERN_URL", gateway.api_url.as_str()),
        ("POSTERN_API_KEY", client.key()),
        ("E2B_API_URL", &gateway.api_url),
        ("E2B_SANDBOX_URL", &gateway.api_url),
        ("E2B_VOLUME_API_URL", &gateway.api_url),
        ("E2B_API_KEY", client.key()),
        ("E2B_DOMAIN", &gateway.domain),
    ];
    let export =
        |(name, value): (&str, &str)| output::print(format!("export {name}={}", quoted(value)));
    variables.into_iter().try_for_each(export)?;
    let Some(authority) = &gateway.port_authority else {
        return Ok(());
    };
    let trusting = if trust || client.is_local() {
        shell_trust::variables(authority)
    } else {
        Err(anyhow!(
            "the gateway is not this host's own; if you trust it and the way to it, add --trust"
        ))
    };
    let trusting = trusting.unwrap_or_else(|error| {
        eprintln!("postern: this shell will not trust https:// port URLs: {error:#}");
        Vec::new()
    });
    let mut pairs = trusting.iter().map(|(name, path)| (*name, path.as_str()));
    pairs.try_for_each(export)
}

/// The output is meant for `eval`, so a value is quoted unless it is plainly safe.
pub(super) fn quoted(value: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-./:".contains(&byte);
    if value.bytes().all(is_plain) {
        return value.to_owned();
    }
    format!("'{}'", value.replace('\'', r"'\''"))
}

#[derive(clap::Args)]
pub struct Prepare {
    /// Built-in templates: base, code-interpreter, agent
    #[arg(value_name = "TEMPLATE", default_value = BASE)]
    templates: Vec<String>,
}

impl Prepare {
    pub fn run(self) -> Result<()> {
        if let Some(obstacle) = rootless::image_obstacle() {
            bail!(obstacle);
        }
        let cache = home::cache();
        for name in self.templates {
            let id = prepare_image(&name, &cache, &|step| eprintln!("{step}"))?;
            eprintln!("The {name} image {id} is ready in {}.", cache.display());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::quoted;

    #[test]
    fn a_shell_reads_a_value_back_unchanged() {
        for value in ["http://[::1]:7070", "it's $(true) `x` \"y\"", "plain"] {
            let script = format!("value={}; printf %s \"$value\"", quoted(value));
            let echoed = std::process::Command::new("sh")
                .args(["-c", &script])
                .output();
            assert_eq!(echoed.unwrap().stdout, value.as_bytes());
        }
    }
}
