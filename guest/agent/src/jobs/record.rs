//! What is known of a job, apart from its output.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

const MAX_COMMAND_BYTES: usize = 512;
/// As timeout(1) exits.
const TIMED_OUT: i32 = 124;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    Running,
    Exited,
    Killed,
    TimedOut,
    /// It was running when the machine stopped.
    Interrupted,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Record {
    pub id: u32,
    command: String,
    user: String,
    pub state: State,
    exit_code: Option<i32>,
    /// Unix milliseconds.
    started_at: u64,
    ended_at: Option<u64>,
    pub start_sequence: u64,
    end_sequence: Option<u64>,
}

impl Record {
    pub(super) fn new(id: u32, sequence: u64, words: &[&str], user: &str) -> Record {
        let mut command = Vec::from_iter(words.iter().map(|word| quote(word))).join(" ");
        if command.len() > MAX_COMMAND_BYTES {
            let kept = command.floor_char_boundary(MAX_COMMAND_BYTES - '…'.len_utf8());
            command = format!("{}…", &command[..kept]);
        }
        Record {
            id,
            command,
            user: user.into(),
            state: State::Running,
            exit_code: None,
            started_at: now(),
            ended_at: None,
            start_sequence: sequence,
            end_sequence: None,
        }
    }

    pub(super) fn end(&mut self, sequence: u64, status: Option<ExitStatus>, timed_out: bool) {
        (self.state, self.exit_code) = match status.map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) => (State::Exited, Some(code)),
            Some(_) if timed_out => (State::TimedOut, Some(TIMED_OUT)),
            Some((_, signal)) => (State::Killed, signal.map(|signal| 128 + signal)),
            None => (State::Interrupted, None),
        };
        self.ended_at = Some(now());
        self.end_sequence = Some(sequence);
    }

    pub(super) fn last_sequence(&self) -> u64 {
        self.end_sequence.unwrap_or(self.start_sequence)
    }
}

/// As a shell would need it.
fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "%+,-./:=@_".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

fn now() -> u64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_epoch.as_millis().try_into().unwrap_or_default()
}
