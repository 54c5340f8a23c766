//! Starts a command as a user, in a session of its own, on pipes or a terminal.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::Arc;

use libc::{CLOSE_RANGE_CLOEXEC, SYS_close_range};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::unistd::{chdir, setgid, setgroups, setsid, setuid};
use postern_protocol::connect::Code;
use postern_protocol::process::{Environment, Size, Start};
use tokio::sync::oneshot;

use super::output::Source;
use super::pipe::Pipe;
use super::reaper;
use crate::devices;
use crate::rpc::{Error, check_environment};
use crate::users::User;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(crate) struct Child {
    pub pid: u32,
    pub exit: oneshot::Receiver<ExitStatus>,
    pub ends: Ends,
}

/// The agent's ends of a command's standard streams.
pub(crate) struct Ends {
    pub input: Option<Arc<Pipe>>,
    pub terminal: Option<Arc<Pipe>>,
    pub output: Vec<Source>,
}

/// The command gets none of `taken_pids`, which are in ascending order.
pub(crate) fn spawn(
    request: &Start,
    user: &User,
    shared: Environment,
    taken_pids: Vec<u32>,
) -> Result<Child, Error> {
    let config = &request.process;
    if config.cmd.is_empty() {
        return Err(Error::invalid("process.cmd must name a program"));
    }
    check_environment(&config.envs)?;
    let folder = working_folder(config.cwd.as_deref(), user)?;

    // With PATH among its variables, `Command` looks the program up there and not in ours.
    let mut command = Command::new(&config.cmd);
    command
        .args(&config.args)
        .env_clear()
        .envs([("PATH", PATH), ("LANG", "C.UTF-8"), ("SHELL", &user.shell)])
        .envs([("USER", &user.name), ("LOGNAME", &user.name)])
        .envs([("HOME", &user.home), ("PWD", &folder)])
        .envs(request.pty.as_ref().map(|_| ("TERM", "xterm-256color")))
        .envs(shared)
        .envs(&config.envs);

    let launch = || {
        let ends = match &request.pty {
            Some(pty) => attach_terminal(&mut command, user, pty.size)?,
            None => attach_pipes(&mut command, user, request.stdin.unwrap_or(true))?,
        };
        enter_session(&mut command, user, &folder, request.pty.is_some())?;
        let (pid, exit) = spawn_avoiding(&mut command, taken_pids)?;
        Ok(Child { pid, exit, ends })
    };
    launch().map_err(|error| explain(&error, &config.cmd, user, &folder))
}

/// The kernel picks the process id, so a child that got a taken one gives up before it runs anything.
fn spawn_avoiding(
    command: &mut Command,
    taken_pids: Vec<u32>,
) -> io::Result<(u32, oneshot::Receiver<ExitStatus>)> {
    let retries = taken_pids.len();
    let check = move || match taken_pids.binary_search(&std::process::id()) {
        Ok(_) => Err(Errno::EEXIST.into()),
        Err(_) => Ok(()),
    };
    // SAFETY: the closure makes one system call and reads data prepared before the fork.
    unsafe { command.pre_exec(check) };
    for _ in 0..retries {
        match reaper::spawn(command) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            outcome => return outcome,
        }
    }
    reaper::spawn(command)
}

fn working_folder(asked: Option<&str>, user: &User) -> Result<PathBuf, Error> {
    let Some(asked) = asked.filter(|asked| !asked.is_empty()) else {
        let home = user.home.is_dir().then(|| user.home.clone());
        return Ok(home.unwrap_or_else(|| "/".into()));
    };
    let folder = user.resolve(asked);
    match folder.metadata() {
        Ok(metadata) if metadata.is_dir() => Ok(folder),
        Ok(_) => Err(Error::invalid(format!("cwd {folder:?} is not a directory"))),
        Err(error) => Err(Error::invalid(format!(
            "cannot use cwd {folder:?}: {error}; name another, such as \"/\""
        ))),
    }
}

fn attach_pipes(command: &mut Command, user: &User, stdin: bool) -> io::Result<Ends> {
    let (stdout, child_stdout) = io::pipe()?;
    let (stderr, child_stderr) = io::pipe()?;
    command.stdin(devices::NULL.file()?.try_clone()?);
    command.stdout(chown_to(child_stdout, user)?);
    command.stderr(chown_to(child_stderr, user)?);
    let mut input = None;
    if stdin {
        let (child_stdin, stdin) = io::pipe()?;
        command.stdin(chown_to(child_stdin, user)?);
        input = Some(Arc::new(Pipe::new(stdin)?));
    }
    let output = vec![
        Source::new("stdout", Arc::new(Pipe::new(stdout)?)),
        Source::new("stderr", Arc::new(Pipe::new(stderr)?)),
    ];
    Ok(Ends {
        input,
        terminal: None,
        output,
    })
}

fn attach_terminal(command: &mut Command, user: &User, size: Size) -> io::Result<Ends> {
    let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
    unlockpt(&master)?;
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NOCTTY);
    let slave = chown_to(options.open(ptsname_r(&master)?)?, user)?;
    command.stdin(slave.try_clone()?);
    command.stdout(slave.try_clone()?);
    command.stderr(slave);
    let master = Arc::new(Pipe::new(master)?);
    master.resize(size)?;
    Ok(Ends {
        input: Some(master.clone()),
        terminal: Some(master.clone()),
        output: vec![Source::new("pty", master)],
    })
}

/// Only a stream's owner can open it again by name, as `echo > /dev/stderr` does.
fn chown_to(end: impl Into<OwnedFd>, user: &User) -> io::Result<OwnedFd> {
    let end = end.into();
    fchown(end.as_fd(), Some(user.uid.as_raw()), None)?;
    Ok(end)
}

fn enter_session(
    command: &mut Command,
    user: &User,
    folder: &Path,
    terminal: bool,
) -> io::Result<()> {
    let (uid, gid, groups) = (user.uid, user.gid, user.groups.clone());
    let folder = CString::new(folder.as_os_str().as_bytes())?;
    let enter = move || {
        setsid()?;
        if terminal {
            // SAFETY: the request takes an integer, and standard input is the terminal by now.
            Errno::result(unsafe { libc::ioctl(libc::STDIN_FILENO, libc::TIOCSCTTY, 0) })?;
        }
        // Whatever root left open must not reach another user. Only marked, since `Command` still
        // needs its own descriptor to report a failed exec.
        // SAFETY: the call takes three integers and closes nothing.
        unsafe { libc::syscall(SYS_close_range, 3, u32::MAX, CLOSE_RANGE_CLOEXEC) };
        setgroups(&groups)?;
        setgid(gid)?;
        setuid(uid)?;
        Ok(chdir(folder.as_c_str())?)
    };
    // SAFETY: the closure only makes system calls, on data prepared before the fork.
    unsafe { command.pre_exec(enter) };
    Ok(())
}

fn explain(error: &io::Error, program: &str, user: &User, folder: &Path) -> Error {
    let code = match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::ENOENT | Errno::ENOTDIR) => {
            let is_path = program.contains('/');
            let searched = if is_path { "" } else { " in PATH" };
            let message = format!("cannot run {program:?}: no such program{searched}");
            return Error::new(Code::NotFound, message);
        }
        Some(Errno::EACCES | Errno::EPERM) => Code::PermissionDenied,
        Some(Errno::EAGAIN | Errno::ENOMEM | Errno::EMFILE | Errno::ENFILE | Errno::ENOSPC) => {
            Code::ResourceExhausted
        }
        Some(Errno::E2BIG | Errno::ENOEXEC | Errno::ENAMETOOLONG) | None => Code::InvalidArgument,
        Some(_) => Code::Internal,
    };
    let name = &user.name;
    let message = format!("cannot run {program:?} as {name} in {folder:?}: {error}");
    Error::new(code, message)
}
