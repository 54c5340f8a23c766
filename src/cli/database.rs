//! `postern database`, which works on the home of a stopped gateway.

use anyhow::Result;
use clap::Subcommand;

use crate::gateway::database::relocate;

#[derive(Subcommand)]
pub enum Command {
    /// Copy everything into an empty database, and retire the present one. Stop the gateway first
    Move {
        /// postgres://USER@HOST/DATABASE, with any password in PGPASSWORD, or sqlite:///PATH
        #[arg(value_name = "URL")]
        to: String,
        /// The present database [default: SQLite in POSTERN_HOME]
        #[arg(long, value_name = "URL")]
        from: Option<String>,
    },
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let Command::Move { to, from } = self;
        for (table, rows) in relocate(from.as_deref(), &to).await? {
            eprintln!("{rows:>8} {table}");
        }
        eprintln!("Moved. From now on, give the gateway the new URL as --database.");
        Ok(())
    }
}
