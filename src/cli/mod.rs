//! The command line. Results go to stdout; progress, hints and errors go to stderr.

mod accounts;
mod agent;
mod approvals;
mod blocked;
mod client;
mod cp;
mod create;
mod database;
mod doctor;
mod endpoint;
mod exec;
mod forward;
mod guard;
mod help;
mod identity;
mod log;
mod networks;
mod nodes;
mod output;
mod owners;
mod personal;
mod placement;
mod policy;
mod policy_files;
mod policy_source;
mod project;
mod revisions;
mod run;
mod run_code;
mod sandboxes;
mod secrets;
mod setup;
mod shell_trust;
mod signals;
mod skill;
mod ssh;
mod sudo;
mod templates;
mod versions;
mod volumes;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use postern_common::text::multi_line;
use postern_netpolicy::{PolicyError, TargetError};

use crate::exit::{INVALID_INPUT, OWN_FAILURE, Stopped};
use crate::home::Home;
use crate::rootless;

/// These pass on their command's code, so even a usage error exits with `OWN_FAILURE`.
const RUN_A_COMMAND: [&str; 6] = ["attach", "exec", "guard", "run", "shell", "ssh"];

/// A self-hosted gateway for AI-agent sandboxes
#[derive(Parser)]
#[command(
    version,
    after_help = "SB is a sandbox's id or name. POLICY is a file, a stored policy or a preset."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a coding agent on a copy of this repository; its work comes back as a branch
    Run(run::Run),
    /// List the runs that can be resumed
    Runs(output::Format),
    /// Run the gateway
    Up(Box<crate::gateway::Options>),
    /// Print the variables that let a shell use the gateway
    Env {
        /// Trust the gateway's certificate authority even if that gateway is not this host's own
        #[arg(long)]
        trust: bool,
    },
    /// Start a sandbox and print its id
    Create(create::Create),
    /// Run a command in a sandbox
    Exec(exec::Exec),
    /// List the commands that `exec -d` started, or stop one
    Jobs(exec::jobs::Jobs),
    /// Replay a job's output, follow it and exit with its code
    Attach(exec::jobs::Attach),
    /// Open a terminal in a sandbox
    Shell(exec::shell::Shell),
    /// Log in to a sandbox with OpenSSH; it needs no server and no SSH key
    Ssh(ssh::Ssh),
    /// Print the settings that make `ssh SB.postern` work, also for scp, rsync and editors
    SshConfig,
    /// Copy a file or a folder to or from a sandbox or a volume
    Cp(cp::Cp),
    /// Run code from stdin in a sandbox's interpreter, which keeps its variables
    RunCode(run_code::RunCode),
    /// Forward a local TCP port to a sandbox's port
    Forward(forward::Forward),
    /// Run a host command confined to the working folder and a policy
    Guard(guard::Guard),
    #[command(flatten)]
    Sandbox(sandboxes::Command),
    #[command(flatten)]
    Version(versions::Command),
    /// Manage the volumes that sandboxes share, and that outlive them
    #[command(subcommand)]
    Volume(volumes::Command),
    /// List private networks and their members
    Networks(owners::ListOptions),
    /// Build and manage the images that sandboxes start from
    #[command(subcommand)]
    Template(templates::Command),
    /// Check, test, apply and learn egress policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Manage the secrets that the gateway adds to outbound calls
    #[command(subcommand)]
    Secret(secrets::Command),
    #[command(flatten)]
    Account(accounts::Command),
    #[command(flatten)]
    Approval(approvals::Command),
    /// Show what was allowed and denied
    Log(log::Log),
    /// Build the images of built-in templates now, so that the first `create` needs no download
    Prepare(setup::Prepare),
    /// Move the gateway's database, as from SQLite to PostgreSQL
    #[command(subcommand)]
    Database(database::Command),
    /// Show the issuer of sandboxes' identity tokens, and rotate its keys
    Identity(identity::Command),
    /// List and drain the nodes of a cluster
    #[command(subcommand)]
    Node(nodes::Command),
    /// Check that this host can run sandboxes
    Doctor(doctor::Doctor),
    /// Write a SKILL.md that teaches a coding agent to use sandboxes
    Skill(skill::Skill),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let first_word = std::env::args_os().nth(1).unwrap_or_default();
    let runs_a_command = RUN_A_COMMAND.iter().any(|name| first_word == *name);
    let command = match parse(first_word == "guard") {
        Ok(command) => command,
        Err(usage) if usage.use_stderr() && runs_a_command => {
            let _ = usage.print();
            return OWN_FAILURE.into();
        }
        Err(usage) => usage.exit(),
    };
    let runs_code = matches!(command, Command::RunCode(_));
    let error = match block_on(command) {
        Ok(code) => return code,
        Err(error) => error,
    };
    if error.is::<output::ReaderGone>() {
        return (128 + libc::SIGPIPE as u8).into();
    }
    // The terminal may have been closed.
    let _ = writeln!(
        std::io::stderr(),
        "postern: {}",
        multi_line(&format!("{error:#}"))
    );
    match () {
        () if let Some(Stopped { code, .. }) = error.downcast_ref() => (*code).into(),
        () if runs_a_command || runs_code => OWN_FAILURE.into(),
        () if error.is::<PolicyError>() || error.is::<TargetError>() => INVALID_INPUT.into(),
        () => ExitCode::FAILURE,
    }
}

/// Describing every command takes milliseconds, which `guard` adds to each command that it runs.
fn parse(is_guard: bool) -> Result<Command, clap::Error> {
    if is_guard && let Ok(guard) = guard::Guard::try_parse_from(std::env::args_os().skip(1)) {
        return Ok(Command::Guard(guard));
    }
    let matches = help::grouped(Cli::command()).try_get_matches()?;
    Ok(Cli::from_arg_matches(&matches)?.command)
}

/// Before any thread exists.
fn enter_user_namespace(command: &Command) -> Result<()> {
    match command {
        Command::Up(options) if !options.check && rootless::is_ordinary_user() => {
            let home = Home::from_environment();
            home.create()?;
            rootless::enter(Some(&home))
        }
        Command::Up(_) | Command::Prepare(_) | Command::Doctor(_) => rootless::enter(None),
        _ => Ok(()),
    }
}

fn block_on(command: Command) -> Result<ExitCode> {
    let entered = enter_user_namespace(&command);
    let mut runtime = match command {
        Command::Up(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    if matches!(command, Command::Guard(_) | Command::Run(_)) {
        // They fork, which waits until no other thread is left.
        runtime.thread_keep_alive(Duration::from_millis(1));
    }
    let runtime = runtime.enable_all().build()?;
    let result = runtime.block_on(run(command, entered));
    // A thread may still be blocked on stdin, or on an image build.
    runtime.shutdown_background();
    result
}

/// `entered` is the outcome of [`enter_user_namespace`].
async fn run(command: Command, entered: Result<()>) -> Result<ExitCode> {
    match command {
        Command::Up(options) => {
            entered?;
            crate::gateway::run(*options).await?
        }
        Command::Run(run) => return run.run().await,
        Command::Runs(format) => run::list(format)?,
        Command::Env { trust } => setup::print_environment(trust).await?,
        Command::Create(create) => create.run().await?,
        Command::Exec(exec) => return exec.run().await,
        Command::Jobs(jobs) => jobs.run().await?,
        Command::Attach(attach) => return attach.run().await,
        Command::Shell(shell) => return shell.run().await,
        Command::Ssh(ssh) => ssh.run().await?,
        Command::SshConfig => ssh::print_config()?,
        Command::Volume(command) => command.run().await?,
        Command::Networks(options) => networks::list(options).await?,
        Command::Cp(cp) => return cp.run().await,
        Command::RunCode(command) => return command.run().await,
        Command::Forward(forward) => forward.run().await?,
        Command::Account(command) => command.run().await?,
        Command::Guard(guard) => return guard.run().await,
        Command::Sandbox(command) => command.run().await?,
        Command::Version(command) => command.run().await?,
        Command::Template(command) => command.run().await?,
        Command::Policy(command) => return command.run().await,
        Command::Secret(command) => command.run().await?,
        Command::Approval(command) => command.run().await?,
        Command::Log(log) => log.run().await?,
        Command::Prepare(prepare) => entered.and_then(|()| prepare.run())?,
        Command::Database(command) => command.run().await?,
        Command::Identity(command) => command.run().await?,
        Command::Node(command) => command.run().await?,
        Command::Doctor(options) => return doctor::run(options, entered).await,
        Command::Skill(skill) => skill.run()?,
        Command::Completions { shell } => print_completions(shell)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Through a buffer, since the generator panics if its reader has gone.
fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "postern", &mut script);
    output::write_all(std::io::stdout().lock(), &script)
}
