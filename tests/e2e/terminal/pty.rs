//! A command on a terminal of its own, with the test as the person at it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{Termios, tcgetattr};

const TIMEOUT: Duration = Duration::from_secs(300);

pub struct Terminal {
    master: PtyMaster,
    slave: File,
    child: Child,
    settings: Termios,
    /// Since what was last expected.
    screen: String,
}

impl Terminal {
    pub fn run(mut command: Command) -> Terminal {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let master = posix_openpt(flags).unwrap();
        unlockpt(&master).unwrap();
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_NOCTTY);
        let slave = options.open(ptsname_r(&master).unwrap()).unwrap();
        resize(&master, 100, 30);
        let end = || slave.try_clone().unwrap();
        command.stdin(end()).stdout(end()).stderr(end());
        let take_terminal = || {
            nix::unistd::setsid()?;
            // SAFETY: the request takes an integer.
            Errno::result(unsafe { libc::ioctl(libc::STDIN_FILENO, libc::TIOCSCTTY, 0) })?;
            Ok(())
        };
        // SAFETY: the hook only makes system calls.
        unsafe { command.pre_exec(take_terminal) };
        Terminal {
            settings: tcgetattr(&slave).unwrap(),
            child: command.spawn().unwrap(),
            screen: String::new(),
            master,
            slave,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, columns: u16, rows: u16) {
        resize(&self.master, columns, rows);
    }

    pub fn is_restored(&self) -> bool {
        tcgetattr(&self.slave).unwrap() == self.settings
    }

    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        let at = self.wait(text, |terminal| terminal.screen.find(text));
        self.screen.drain(..at + text.len());
    }

    /// The exit code. The terminal must be as it was at the start.
    #[track_caller]
    pub fn finish(&mut self) -> Option<i32> {
        let status = self.wait("the end", |terminal| terminal.child.try_wait().unwrap());
        assert!(self.is_restored());
        status.code()
    }

    #[track_caller]
    fn wait<T>(&mut self, what: &str, found: impl Fn(&mut Terminal) -> Option<T>) -> T {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let has_ended = self.child.try_wait().unwrap().is_some();
            let mut shown = Vec::new();
            // It ends with an error once there is nothing more.
            let _ = self.master.read_to_end(&mut shown);
            self.screen += &String::from_utf8_lossy(&shown);
            if let Some(found) = found(self) {
                return found;
            }
            let may_come = !has_ended && Instant::now() < deadline;
            assert!(may_come, "no {what:?} after {:?}", self.screen);
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn resize(master: &PtyMaster, columns: u16, rows: u16) {
    let size = libc::winsize {
        ws_col: columns,
        ws_row: rows,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: the request reads one winsize, which outlives the call.
    Errno::result(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCSWINSZ, &size) }).unwrap();
}
