//! `postern identity`.

use anyhow::Result;
use postern_api::wire;
use postern_common::text::one_line;

use super::client::Client;
use super::output;

#[derive(clap::Args)]
pub struct Command {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Sign with the next key from now on. This also happens by itself, once a week
    Rotate {
        /// Withdraw all keys, as after a leak, so that no token signed so far verifies
        #[arg(long)]
        revoke: bool,
    },
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let client = Client::from_environment()?;
        let identity: wire::Identity = match self.action {
            None => client.get("/identity").await?,
            Some(Action::Rotate { revoke }) => {
                let asked = wire::RotateIdentity { revoke };
                client.post("/identity/rotate", &asked).await?.json()?
            }
        };
        if self.json {
            return output::print_json(&identity);
        }
        let mut lines = vec![("Issuer", identity.issuer)];
        lines.extend(
            ["Signing key", "Next key", "Last key"]
                .into_iter()
                .zip(identity.keys),
        );
        lines.push(("Rotates", output::time(identity.rotates_at)));
        let line = |(name, value): &(&str, String)| format!("{name:<13}{}", one_line(value));
        output::print(Vec::from_iter(lines.iter().map(line)).join("\n"))
    }
}
