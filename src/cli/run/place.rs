//! Where a run's commands run: confined on this host, or in a VM.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use postern_api::wire::CreateSandbox;
use tokio::time::sleep;

use super::native::Native;
use super::vm::Vm;
use crate::cli::signals::TerminationSignals;
use crate::terminal::notify;

const START: &str = include_str!("start.sh");
pub const MAX_OUTPUT_BYTES: u64 = 4 << 30;
/// The agent's settings can make git wait for ever.
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const QUIET_TIME: Duration = Duration::from_secs(20);
const MAX_COMPLAINT_BYTES: u64 = 2000;

pub enum Place<'a> {
    Native(Native<'a>),
    Vm(Box<Vm<'a>>),
}

/// A command that the user attends.
#[derive(Clone, Default)]
pub struct Launch {
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Written below the home unless they exist.
    pub files: BTreeMap<String, String>,
    /// Below the copy's root.
    pub folder: String,
    /// As an agent's `history` and `resume`.
    pub resuming: [String; 2],
}

/// How a command ended, and a line about what the policy denied it.
pub type Outcome = (ExitCode, Option<String>);

impl Launch {
    pub(super) fn words(&self) -> Vec<String> {
        let mut words = Vec::from(["sh", "-c", START, "postern", &self.folder].map(String::from));
        words.extend(self.resuming.clone());
        words.extend(self.files.clone().into_iter().flat_map(<[String; 2]>::from));
        words.push("--".into());
        words.extend(self.command.clone());
        words
    }
}

impl Place<'_> {
    /// Of the copy, as its commands see it.
    pub fn root(&self) -> String {
        match self {
            Place::Native(native) => native.root().display().to_string(),
            Place::Vm(vm) => vm.record.folder.clone(),
        }
    }

    pub async fn has_program(&self, program: &str) -> bool {
        match self {
            Place::Native(native) => native.has_program(program),
            Place::Vm(vm) => vm.has_program(program).await,
        }
    }

    /// Under the name and policy of `sandbox`.
    pub async fn attend(&self, launch: &Launch, sandbox: CreateSandbox) -> Result<Outcome> {
        match self {
            Place::Native(native) => native.attend(launch, sandbox).await,
            Place::Vm(vm) => vm.attend(launch, sandbox).await,
        }
    }

    /// Runs a shell script of ours in the copy, and returns its output.
    pub async fn script(&self, script: &str, arguments: &[&str], input: File) -> Result<File> {
        // In blocks of 512 bytes. A lower limit of the user's stays.
        let script = format!("ulimit -f {} 2>/dev/null\n{script}", MAX_OUTPUT_BYTES / 512);
        let words = ["sh", "-c", &script, "postern"]
            .into_iter()
            .chain(arguments.iter().copied());
        let words = Vec::from_iter(words.map(String::from));
        let capturing = async {
            match self {
                Place::Native(native) => native.capture(words, input).await,
                Place::Vm(vm) => vm.capture(&words, Some(&vm.record.folder), input).await,
            }
        };
        let giving_up = async {
            sleep(QUIET_TIME).await;
            notify("waiting for git in the sandbox");
            sleep(SCRIPT_TIMEOUT).await;
        };
        let mut signals = TerminationSignals::catch()?;
        let (code, [mut output, mut errors]) = tokio::select! {
            captured = capturing => captured?,
            () = giving_up => bail!("git in its sandbox does not finish"),
            _ = signals.next() => bail!("interrupted"),
        };
        let mut complaint = Vec::new();
        errors.rewind()?;
        errors
            .take(MAX_COMPLAINT_BYTES)
            .read_to_end(&mut complaint)?;
        ensure!(
            code == 0,
            "in its sandbox: {} (exit code {code})",
            String::from_utf8_lossy(&complaint).trim()
        );
        output.rewind()?;
        Ok(output)
    }
}
