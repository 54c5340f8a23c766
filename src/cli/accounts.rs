//! `postern key`, `limit`, `usage` and `audit`.

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub async fn run(self) -> anyhow::Result<std::process::ExitCode> {
        match self {}
    }
}
