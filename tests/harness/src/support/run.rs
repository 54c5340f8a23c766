//! Running a command to its end, within a deadline.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::Process;

/// Enough for a template's first boot, nested under emulation on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(600);

pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    description: String,
}

pub struct Started {
    pub process: Process,
    outputs: [File; 2],
    description: String,
}

pub trait Run {
    fn start_with(&mut self, input: &[u8]) -> Started;

    fn start(&mut self) -> Started {
        self.start_with(b"")
    }

    fn finish(&mut self) -> Finished {
        self.start().finish()
    }

    /// Its trimmed stdout; panics unless it succeeds.
    #[track_caller]
    fn succeed(&mut self) -> String {
        self.finish().expect_code(0).stdout.trim().to_owned()
    }
}

impl Run for Command {
    fn start_with(&mut self, input: &[u8]) -> Started {
        let [mut stdin, stdout, stderr] = [(); 3].map(|()| tempfile::tempfile().unwrap());
        stdin.write_all(input).unwrap();
        stdin.rewind().unwrap();
        self.stdin(stdin);
        self.stdout(Stdio::from(stdout.try_clone().unwrap()));
        self.stderr(Stdio::from(stderr.try_clone().unwrap()));
        Started {
            process: Process::spawn(self).unwrap(),
            outputs: [stdout, stderr],
            description: format!("{:?}", self.get_args().collect::<Vec<_>>()),
        }
    }
}

impl Started {
    pub fn stdout_so_far(&self) -> String {
        text_of(&self.outputs[0])
    }

    pub fn stderr_so_far(&self) -> String {
        text_of(&self.outputs[1])
    }

    /// The ids by which this host knows its children, theirs and so on, the nearest first.
    pub fn descendants(&self) -> Vec<u32> {
        let mut found = vec![self.process.id()];
        let mut next = 0;
        while let Some(pid) = found.get(next) {
            let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
            found.extend(
                children
                    .unwrap_or_default()
                    .split_whitespace()
                    .flat_map(str::parse::<u32>),
            );
            next += 1;
        }
        found.split_off(1)
    }

    pub fn is_running(&mut self) -> bool {
        self.process.try_wait().unwrap().is_none()
    }

    pub fn finish(mut self) -> Finished {
        let deadline = Instant::now() + TIMEOUT;
        while self.is_running() {
            let (what, stderr) = (&self.description, || self.stderr_so_far());
            assert!(Instant::now() < deadline, "{what} hangs:\n{}", stderr());
            std::thread::sleep(Duration::from_millis(10));
        }
        Finished {
            code: self.process.wait().unwrap().code(),
            stdout: self.stdout_so_far(),
            stderr: self.stderr_so_far(),
            description: self.description,
        }
    }
}

impl Finished {
    #[track_caller]
    pub fn expect_code(self, code: i32) -> Finished {
        let Finished {
            description,
            stdout,
            stderr,
            ..
        } = &self;
        assert_eq!(self.code, Some(code), "{description}\n{stdout}\n{stderr}");
        self
    }
}

/// Opens the file anew, so as not to move the offset that the child writes at.
fn text_of(file: &File) -> String {
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file));
    let mut bytes = Vec::new();
    File::open(path).unwrap().read_to_end(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}
