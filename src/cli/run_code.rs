//! `postern run-code`.

mod events;
mod files;
mod report;

use std::collections::BTreeMap;
use std::io::{IsTerminal, Read};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::{Method, header};
use postern_api::wire;
use postern_protocol::INTERPRETER_PORT;
use postern_templates::CODE_INTERPRETER;
use reqwest::Response;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::client::Client;
use super::endpoint::{Endpoint, Lines, Refused, small_json};
use super::output;
use crate::exit::TIMED_OUT;
use crate::units;
use report::Report;

const MAX_CODE: u64 = 16 << 20;
/// After a boot from disk, the server takes a moment to listen.
const START_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(
    after_help = "The sandbox must come from `postern create --template code-interpreter`.\n\
    Exits with 1 if the code fails, 124 on a timeout and 125 if it could not be run."
)]
pub struct RunCode {
    #[arg(value_name = "SB")]
    sandbox: String,
    /// The code, in place of stdin
    #[arg(short, long, allow_hyphen_values = true)]
    code: Option<String>,
    /// python (the default), javascript or bash
    #[arg(short, long)]
    language: Option<String>,
    /// Run in this context, and not in the language's default one
    #[arg(long, value_name = "ID", conflicts_with_all = ["language", "new_context"])]
    context: Option<String>,
    /// Run in a new context, and name it on stderr
    #[arg(long)]
    new_context: bool,
    /// The new context's working folder
    #[arg(long, value_name = "DIR", requires = "new_context")]
    cwd: Option<String>,
    /// Restart the context first, which forgets its variables
    #[arg(long)]
    restart: bool,
    /// A variable for this run alone
    #[arg(long, value_name = "K=V", value_parser = units::pair)]
    env: Vec<(String, String)>,
    /// Interrupt the code after this long
    #[arg(long, value_name = "DUR", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// Where charts and other images are saved [default: here, or with --json nowhere]
    #[arg(long, value_name = "DIR")]
    images: Option<PathBuf>,
    #[command(flatten)]
    format: output::Format,
}

impl RunCode {
    pub async fn run(self) -> Result<ExitCode> {
        let client = Client::from_environment()?;
        let sandbox = client.sandbox(&self.sandbox).await?;
        let endpoint = client.endpoint;
        let interpreter = Interpreter { endpoint, sandbox };
        let code = self.code.map_or_else(read_stdin, Ok)?;
        let mut report = Report::new(self.format, self.images)?;

        let mut language = self.language;
        let mut context = self.context;
        if self.new_context {
            let request = json!({"language": language.take(), "cwd": self.cwd});
            let reply = small_json(interpreter.post("/contexts", &request).await?).await;
            let id = reply["id"].as_str();
            let id = id.context("the interpreter named no context")?;
            report.name_context(id);
            context = Some(id.into());
        }
        let request = json!({
            "code": code,
            "language": language,
            "context_id": context,
            "env_vars": BTreeMap::from_iter(self.env),
            "restart": self.restart,
        });
        let following = async {
            let mut lines = Lines::new(interpreter.post("/execute", &request).await?);
            while let Some(event) = events::next(&mut lines).await? {
                report.add(event)?;
            }
            anyhow::Ok(())
        };
        // Hanging up, here or at Ctrl-C, is what interrupts the code.
        let followed = timeout(self.timeout.unwrap_or(Duration::MAX), following).await;
        let Ok(followed) = followed else {
            report.time_out()?;
            report.finish()?;
            return Ok(TIMED_OUT.into());
        };
        followed?;
        report.finish()
    }
}

fn read_stdin() -> Result<String> {
    let stdin = std::io::stdin();
    if stdin.is_terminal() {
        eprintln!("Type the code, then Ctrl-D.");
    }
    let mut code = Vec::new();
    let read = stdin.take(MAX_CODE + 1).read_to_end(&mut code);
    read.context("cannot read stdin")?;
    if code.len() as u64 > MAX_CODE {
        bail!("the code is over 16 MiB; copy data in with `postern cp`");
    }
    String::from_utf8(code).context("the code is not UTF-8")
}

/// The guest's interpreter, reached through the front door.
struct Interpreter {
    endpoint: Endpoint,
    sandbox: wire::Sandbox,
}

impl Interpreter {
    async fn post(&self, path: &str, body: &Value) -> Result<Response> {
        let sandbox = &self.sandbox;
        let name = sandbox.name.as_ref().unwrap_or(&sandbox.id);
        let should_have_one = sandbox.template.as_deref() == Some(CODE_INTERPRETER);
        let token = sandbox.traffic_access_token.as_deref().unwrap_or_default();
        let deadline = Instant::now() + START_TIMEOUT;
        let is_port_closed = |refused: &Refused| refused.is_port_closed;
        loop {
            let request = self
                .endpoint
                .guest_request(sandbox, INTERPRETER_PORT, Method::POST, path)?
                .header(header::CONTENT_TYPE, "application/json")
                .header("e2b-traffic-access-token", token)
                .body(body.to_string());
            match self.endpoint.send(request).await {
                Err(error) if error.downcast_ref().is_some_and(is_port_closed) => {}
                answer => return answer,
            }
            if !should_have_one {
                bail!(
                    "{name} has no code interpreter; make a sandbox that has one with `postern create \
                     --template {CODE_INTERPRETER}`, or use `postern exec`"
                );
            }
            if Instant::now() > deadline {
                bail!(
                    "the interpreter of {name} is not running; start it with `postern exec {name} -d \
                     -- /opt/postern/interpreter/start`"
                );
            }
            sleep(Duration::from_millis(250)).await;
        }
    }
}
