//! The user's own terminal, while a sandbox's is shown in it.

use std::io::{self, IsTerminal, stdin, stdout};

use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};

use crate::cli::output;

/// Undoes what a full-screen program leaves on when it is cut off: the other screen, mouse and
/// focus reports, bracketed paste, application keys, a scrolling region, colours, a hidden cursor.
const RESET: &str = concat!(
    "\x1b[?1047l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l",
    "\x1b[?1l\x1b>\x1b7\x1b[r\x1b8\x1b[0m\x1b[?25h",
);

/// Passes every key on as typed, until it is dropped.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> io::Result<RawMode> {
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        tcsetattr(stdin(), SetArg::TCSADRAIN, &raw)?;
        Ok(RawMode(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        if stdout().is_terminal() {
            let _ = output::write_all(stdout().lock(), RESET.as_bytes());
        }
        // Flushed, or the local shell would run what was typed for the sandbox, along with any
        // replies that the guest has drawn from the terminal.
        let _ = tcsetattr(stdin(), SetArg::TCSAFLUSH, &self.0);
    }
}

/// Watches the keys for `~.` at the start of a line, which leaves even a guest that has hung.
#[derive(Default)]
pub enum Escape {
    #[default]
    AtLineStart,
    AfterTilde,
    WithinLine,
}

impl Escape {
    /// The keys to pass on; `None` to leave.
    pub fn filter(&mut self, keys: &[u8]) -> Option<Vec<u8>> {
        let mut passed = Vec::with_capacity(keys.len() + 1);
        for &key in keys {
            match (&*self, key) {
                (Escape::AtLineStart, b'~') => {
                    *self = Escape::AfterTilde;
                    continue;
                }
                (Escape::AfterTilde, b'.') => return None,
                (Escape::AfterTilde, b'~') => {}
                (Escape::AfterTilde, _) => passed.push(b'~'),
                _ => {}
            }
            passed.push(key);
            *self = match key {
                b'\r' | b'\n' => Escape::AtLineStart,
                _ => Escape::WithinLine,
            };
        }
        Some(passed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tilde_and_a_dot_that_start_a_line_leave() {
        let mut escape = Escape::default();
        assert_eq!(escape.filter(b"~/a ~.\r~~.\r~").unwrap(), b"~/a ~.\r~.\r");
        assert_eq!(escape.filter(b"."), None);
    }
}
