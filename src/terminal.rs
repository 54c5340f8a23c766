//! The user's own terminal, while a sandbox's is shown in it.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, AsRawFd};

use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use postern_common::text::one_line;
use postern_protocol::process::Size;

/// Undoes what a full-screen program leaves on when it is cut off: the other screen, mouse and
/// focus reports, bracketed paste, application keys, a scrolling region, colours, a hidden cursor.
const RESET: &str = concat!(
    "\x1b[?1047l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l",
    "\x1b[?1l\x1b>\x1b7\x1b[r\x1b8\x1b[0m\x1b[?25h",
);

/// Passes every key on as typed, until it is dropped.
pub struct RawMode {
    terminal: File,
    before: Termios,
}

impl RawMode {
    pub fn enter(terminal: impl AsFd) -> io::Result<RawMode> {
        let terminal = File::from(terminal.as_fd().try_clone_to_owned()?);
        let before = tcgetattr(&terminal)?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        tcsetattr(&terminal, SetArg::TCSADRAIN, &raw)?;
        Ok(RawMode { terminal, before })
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = self.terminal.write_all(RESET.as_bytes());
        // Flushed, or the local shell would run what was typed for the sandbox, along with any
        // replies that the guest has drawn from the terminal.
        let _ = tcsetattr(&self.terminal, SetArg::TCSAFLUSH, &self.before);
    }
}

pub fn size(terminal: impl AsRawFd) -> Size {
    let mut size = libc::winsize {
        ws_row: 0,
        ws_col: 0,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    // SAFETY: the request writes one winsize, which outlives the call.
    unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCGWINSZ, &mut size) };
    match (size.ws_col, size.ws_row) {
        (0, _) | (_, 0) => Size { cols: 80, rows: 24 },
        (cols, rows) => Size { cols, rows },
    }
}

/// Unlike `eprintln`, it survives a closed stderr, and ends its line on a terminal in raw mode.
pub fn notify(message: &str) {
    let mut stderr = io::stderr();
    let end = if stderr.is_terminal() { "\r\n" } else { "\n" };
    let line = format!("postern: {}{end}", one_line(message));
    let _ = stderr.write_all(line.as_bytes());
}
