//! `postern policy history` and `revert`.

use anyhow::Result;
use chrono::Utc;
use postern_api::wire::Revision;
use postern_netpolicy::{Rules, diff};

use super::client::{Client, encode};
use super::output::{self, Format};
use super::policy_source;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List a stored policy's revisions. `diff`, `explain` and `test` take one as NAME@REVISION
    History {
        name: String,
        /// Show what each opened and closed
        #[arg(long, conflicts_with = "json")]
        diff: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Store an earlier revision's text as a new revision; returns once it is enforced
    Revert {
        name: String,
        revision: u32,
        #[command(flatten)]
        precondition: Precondition,
    },
}

#[derive(clap::Args)]
pub struct Precondition {
    /// Fail if someone has changed it since this revision; 0 if it must not exist yet
    #[arg(long, value_name = "REVISION")]
    based_on: Option<u32>,
}

impl Precondition {
    pub fn added_to(&self, path: &str) -> String {
        match self.based_on {
            Some(revision) => format!("{path}?basedOn={revision}"),
            None => path.into(),
        }
    }
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let client = Client::from_environment()?;
        let path = |name: &str| format!("/policies/{}/revisions", encode(name));
        match self {
            Command::History { name, diff, format } => {
                let revisions: Vec<Revision> = client.get(&path(&name)).await?;
                if !revisions.iter().any(|it| it.current) {
                    eprintln!("It is deleted; `postern policy revert` brings a revision back.");
                }
                if diff {
                    return print_changes(&name, &revisions).await;
                }
                if format.json {
                    return output::print_listing(&revisions);
                }
                output::print_table(["REVISION", "WRITTEN", "AUTHOR"], revisions, |it| {
                    let mark = if it.current { " (current)" } else { "" };
                    [
                        format!("{}{mark}", it.revision),
                        output::time(it.written_at),
                        output::or_dash(it.author),
                    ]
                })
            }
            Command::Revert {
                name,
                revision,
                precondition,
            } => {
                let path = precondition.added_to(&format!("{}/{revision}/revert", path(&name)));
                client.trigger(&path).await.map(drop)
            }
        }
    }
}

async fn print_changes(name: &str, revisions: &[Revision]) -> Result<()> {
    let load = async |it: &Revision| {
        policy_source::load(&format!("{name}@{}", it.revision))
            .await
            .map(Rules::from)
    };
    for (age, revision) in revisions.iter().enumerate() {
        let changes = match revisions.get(age + 1) {
            Some(earlier) => {
                diff(&load(earlier).await?, &load(revision).await?, Utc::now()).to_string()
            }
            None => "This is the oldest that is kept.".into(),
        };
        let gap = if age == 0 { "" } else { "\n" };
        let author = output::or_dash(revision.author.as_ref());
        output::print(format!(
            "{gap}Revision {}, by {author} at {}\n{changes}",
            revision.revision,
            output::time(revision.written_at)
        ))?;
    }
    Ok(())
}
