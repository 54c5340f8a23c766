//! A confined command has a terminal of its own, and never a descriptor of the user's. So it cannot
//! type into that one, read it from the background, or leave it changed.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::pty::openpty;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, kill, raise, sigaction};
use nix::sys::termios::{LocalFlags, SpecialCharacterIndices, Termios, tcgetattr};
use nix::unistd::{Pid, fchown, getpgrp, tcgetpgrp};
use postern_protocol::process::Size;

use super::spec::Account;
use crate::terminal::{self, RawMode};

/// How often the terminal's size, and whose turn it is, are looked at.
const CHECK_EVERY_MS: u16 = 100;
/// A program that handles Ctrl-Z itself stops within this.
const SUSPENSION_TIMEOUT: Duration = Duration::from_secs(5);
const CHUNK_BYTES: usize = 16 << 10;

pub struct Pty {
    master: File,
    users: File,
    /// Those that both terminals started with.
    settings: Termios,
}

/// Copies between the two terminals until it is dropped.
pub struct Relay {
    state: Arc<Mutex<State>>,
    /// The thread ends when the other end of this pipe closes.
    thread: Option<(io::PipeWriter, JoinHandle<()>)>,
}

#[derive(Default)]
struct State {
    raw_mode: Option<RawMode>,
    /// When the user last pressed Ctrl-Z.
    suspension: Option<Instant>,
}

impl Pty {
    /// Also returns the command's end. `None` if no standard stream is a terminal.
    pub fn open(account: &Account) -> io::Result<Option<(Pty, OwnedFd)>> {
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let streams = [stdout.as_fd(), stderr.as_fd(), stdin.as_fd()];
        let Some(users) = streams.into_iter().find(BorrowedFd::is_terminal) else {
            return Ok(None);
        };
        // In the background, the settings are those of the shell's line editor.
        let settings = is_in_foreground(users)
            .then(|| tcgetattr(users))
            .transpose()?;
        let pair = openpty(None, &settings)?;
        if account.groups.is_some() {
            fchown(&pair.slave, Some(account.uid), None)?;
        }
        fcntl(&pair.master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        fcntl(
            &pair.slave,
            FcntlArg::F_SETFD(nix::fcntl::FdFlag::FD_CLOEXEC),
        )?;
        let pty = Pty {
            settings: tcgetattr(&pair.slave)?,
            master: pair.master.into(),
            users: users.try_clone_to_owned()?.into(),
        };
        pty.follow_size();
        Ok(Some((pty, pair.slave)))
    }

    /// The kernel signals the command only if the size is new.
    fn follow_size(&self) {
        let Size { cols, rows } = terminal::size(self.users.as_fd());
        let size = libc::winsize {
            ws_row: rows,
            ws_col: cols,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        // SAFETY: the request reads one winsize, which outlives the call.
        unsafe { libc::ioctl(self.master.as_raw_fd(), libc::TIOCSWINSZ, &size) };
    }

    /// Takes over the user's terminal if the command needs that. Says whether to read from it.
    fn claim_keys(&self, state: &mut State) -> bool {
        if !is_in_foreground(&self.users) {
            return false;
        }
        // In a pipeline the keys may be a pager's, unless the command asks for them one by one.
        let is_alone = io::stdin().is_terminal() && io::stdout().is_terminal();
        let has_asked = || tcgetattr(&self.master).is_ok_and(|it| it != self.settings);
        if state.raw_mode.is_none() && (is_alone || has_asked()) {
            state.raw_mode = RawMode::enter(&self.users).ok();
        }
        let is_by_line = |it: Termios| it.local_flags.contains(LocalFlags::ICANON);
        state.raw_mode.is_some()
            || (io::stdin().is_terminal() && tcgetattr(&self.users).is_ok_and(is_by_line))
    }

    fn copy(&self, state: &Mutex<State>, stop: io::PipeReader) {
        let key = |index: SpecialCharacterIndices| self.settings.control_chars[index as usize];
        let mut chunk = vec![0; CHUNK_BYTES];
        let mut typed = Vec::new();
        let mut is_open = true;
        loop {
            self.follow_size();
            let takes_keys = is_open && self.claim_keys(&mut lock(state)) && typed.is_empty();
            let mut awaited = PollFlags::POLLIN;
            awaited.set(PollFlags::POLLOUT, !typed.is_empty());
            let mut watched = [
                PollFd::new(stop.as_fd(), PollFlags::POLLIN),
                PollFd::new(self.master.as_fd(), awaited),
                PollFd::new(self.users.as_fd(), PollFlags::POLLIN),
            ];
            let _ = poll(&mut watched[..2 + usize::from(takes_keys)], CHECK_EVERY_MS);
            let [is_over, _, has_keys] = watched.map(|it| it.any() == Some(true));
            match (&self.master).read(&mut chunk) {
                Ok(length @ 1..) => drop((&self.users).write_all(&chunk[..length])),
                Err(error) if error.kind() == ErrorKind::WouldBlock && !is_over => {}
                _ => return,
            }
            let mut state = lock(state);
            if has_keys && !is_over && self.claim_keys(&mut state) {
                match (&self.users).read(&mut chunk) {
                    Ok(length @ 1..) => typed.extend(&chunk[..length]),
                    Ok(0) if tcgetattr(&self.users).is_ok() => {
                        typed.push(key(SpecialCharacterIndices::VEOF));
                    }
                    _ => is_open = false,
                }
                if typed.contains(&key(SpecialCharacterIndices::VSUSP)) {
                    state.suspension = Some(Instant::now());
                }
            }
            typed.drain(..(&self.master).write(&typed).unwrap_or(0));
        }
    }
}

impl Relay {
    pub fn start(pty: Pty) -> io::Result<Relay> {
        let state = Arc::new(Mutex::default());
        pty.claim_keys(&mut lock(&state));
        let (stop, stopper) = io::pipe()?;
        let shared = state.clone();
        let thread = std::thread::Builder::new().spawn(move || pty.copy(&shared, stop))?;
        let thread = Some((stopper, thread));
        Ok(Relay { state, thread })
    }

    /// If the user has just pressed Ctrl-Z, signals this job as their terminal would have.
    pub fn pass_on_suspension(&self) -> bool {
        let pressed = lock(&self.state).suspension.take();
        pressed.is_some_and(|it| it.elapsed() < SUSPENSION_TIMEOUT)
            && kill(Pid::from_raw(0), Signal::SIGTSTP).is_ok()
    }
}

/// Gives the terminal back and stops this process, until the shell continues it.
pub fn suspend(relay: Option<&Relay>) -> nix::Result<()> {
    let mut state = relay.map(|relay| lock(&relay.state));
    if let Some(state) = &mut state {
        state.raw_mode = None;
    }
    // By the signal's own action, which the kernel skips where no shell could continue it.
    let stop = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: the default action is set, and then the handler that was there before.
    unsafe {
        let handler = sigaction(Signal::SIGTSTP, &stop)?;
        raise(Signal::SIGTSTP)?;
        sigaction(Signal::SIGTSTP, &handler).map(drop)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if let Some((stopper, thread)) = self.thread.take() {
            drop(stopper);
            let _ = thread.join();
        }
    }
}

/// A terminal that does not control this process has no jobs to take turns with.
fn is_in_foreground(terminal: impl AsFd) -> bool {
    !tcgetpgrp(terminal).is_ok_and(|job| job != getpgrp())
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
