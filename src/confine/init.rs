//! Process 1 of a confined command. The command can neither signal nor trace it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getpid, setfsgid, setfsuid, setgroups, setpgid, setsid, tcsetpgrp};
use postern_trust::JAVA_VARIABLE;

use super::channel::{Channel, Order, Report};
use super::keeper::release_streams;
use super::protection::Protection;
use super::restrict::Restrictions;
use super::spec::Spec;
use super::trust::{self, Roots};
use super::{sockets, view, volumes};
use crate::exit::{CANNOT_RUN, NOT_FOUND};
use crate::git::Survey;

const EVERY_PROCESS: Pid = Pid::from_raw(-1);

pub fn run(
    spec: &Spec,
    channel: &mut Channel,
    terminal: Option<OwnedFd>,
    hosts_sockets: File,
) -> Result<()> {
    nix::sys::prctl::set_dumpable(false)?;
    // Its own session: no signal to a process group and no `TIOCSTI` reaches the user's.
    setsid()?;
    if let Some(terminal) = &terminal {
        // SAFETY: the request takes an integer.
        Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSCTTY, 0) })?;
    }
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC)
        .context("cannot make a mount namespace")?;
    let devices = volumes::open_devices(spec)?;
    let account = &spec.account;
    if let Some(groups) = &account.groups {
        // Paths and links that the user chose must not be followed with root's rights.
        setgroups(groups)?;
        setfsgid(account.gid);
        setfsuid(account.uid);
    }

    let public_roots = trust::open_public_roots()?;
    let (confined, started) = std::thread::scope(|scope| {
        let starting = scope.spawn(|| match channel.receive() {
            Some(Order::Start { env, trusted_pem }) => {
                Some((env, Roots::new(public_roots, trusted_pem)))
            }
            _ => None,
        });
        (
            confine(spec, terminal.as_ref(), hosts_sockets),
            starting.join(),
        )
    });
    let (survey, mut restrictions, mut protection) = confined?;
    let Ok(Some((env, roots))) = started else {
        return Ok(());
    };
    for problem in roots?.arrange(&account.home, &mut protection)? {
        channel.send(Report::Notice(problem));
    }
    volumes::mount(spec, devices, &mut restrictions)?;
    std::env::set_current_dir(&spec.folder)
        .with_context(|| format!("cannot enter {}", spec.folder.display()))?;
    let mut command = Command::new(&spec.command[0]);
    command.args(&spec.command[1..]);
    command.env_clear().envs(environment(spec, env));
    let enter = move || -> io::Result<()> {
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        if let Some(terminal) = &terminal {
            tcsetpgrp(terminal, getpid())?;
        }
        restrictions.apply()?;
        Ok(SigSet::all().thread_unblock()?)
    };
    // SAFETY: the other threads have ended, so the child finds no lock held.
    let spawned = unsafe { command.pre_exec(enter) }.spawn();
    release_streams()?;
    let code = match spawned {
        Ok(child) => supervise(
            Pid::from_raw(child.id().cast_signed()),
            channel,
            &mut protection,
        ),
        Err(error) => {
            let program = spec.command[0].display();
            channel.send(Report::Notice(format!("cannot run {program}: {error}")));
            let is_missing = error.kind() == ErrorKind::NotFound;
            Ok(if is_missing { NOT_FOUND } else { CANNOT_RUN })
        }
    };

    // The kernel lets no fork slip past this signal.
    let _ = kill(EVERY_PROCESS, Signal::SIGKILL);
    while waitpid(EVERY_PROCESS, Some(nix::sys::wait::WaitPidFlag::__WALL)) != Err(Errno::ECHILD) {}
    for notice in survey.sweep().into_iter().chain(protection.notices()) {
        channel.send(Report::Notice(notice));
    }
    channel.send(Report::Exited(code?));
    Ok(())
}

/// Enters the command's view of the files.
fn confine(
    spec: &Spec,
    terminal: Option<&OwnedFd>,
    hosts_sockets: File,
) -> Result<(Survey, Restrictions, Protection)> {
    let (hidden, reader) = (spec.account.hidden(), spec.git_reader());
    let survey = Survey::take(
        spec.writable_in_place(),
        &hidden,
        &reader,
        spec.asked_ahead.as_ref(),
    )?;
    let writable = view::build(spec, &survey, terminal)?;
    let restrictions = Restrictions::prepare(spec)?;
    let protection = Protection::start(spec, &survey, writable, &hidden)?;
    if !restrictions.stop_sockets() {
        sockets::cover(spec, &survey, hosts_sockets)?;
    }
    volumes::make_mount_points(spec)?;
    view::seal()?;
    Ok((survey, restrictions, protection))
}

fn environment(spec: &Spec, gateways: BTreeMap<String, String>) -> BTreeMap<OsString, OsString> {
    let mut env = spec.env.clone();
    let trusting = trust::variables();
    env.extend(
        trusting
            .iter()
            .map(|(name, value)| (name.into(), value.into())),
    );
    env.extend(
        gateways
            .into_iter()
            .map(|(name, value)| (name.into(), value.into())),
    );
    for (name, value) in &spec.own_env {
        let mut value = value.clone();
        // It holds other options beside ours.
        if let Some(ours) = env.get(name).filter(|_| name == JAVA_VARIABLE) {
            value.extend([" ".as_ref(), ours.as_os_str()]);
        }
        env.insert(name.clone(), value);
    }
    env
}

/// Until the command ends or the caller has gone.
fn supervise(command: Pid, channel: &mut Channel, protection: &mut Protection) -> Result<u8> {
    let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
    let children = SignalFd::with_flags(&Signal::SIGCHLD.into(), flags)?;
    loop {
        while children.read_signal()?.is_some() {}
        if let Some(code) = reap(command, channel) {
            return Ok(code);
        }
        let mut watched = [
            PollFd::new(channel.as_fd(), PollFlags::POLLIN),
            PollFd::new(protection.as_fd(), PollFlags::POLLPRI),
            PollFd::new(children.as_fd(), PollFlags::POLLIN),
        ];
        let has_order = channel.has_order();
        let timeout = if has_order {
            0
        } else {
            protection.check_within_ms()
        };
        let is_quiet = poll(&mut watched, timeout) == Ok(0);
        let [is_ordered, have_mounts_changed, _] = watched.map(|it| it.any() == Some(true));
        if have_mounts_changed || is_quiet {
            protection.restore();
        }
        if has_order || is_ordered {
            let _ = match channel.receive() {
                Some(Order::ToCommand(number)) => kill(command, Signal::try_from(number)?),
                Some(Order::ToJob(number)) => killpg(command, Signal::try_from(number)?),
                _ => return Ok(u8::MAX),
            };
        }
    }
}

/// The command's exit code as a shell gives it, if it has ended. Orphans are this process's too.
fn reap(command: Pid, channel: &Channel) -> Option<u8> {
    loop {
        let mut status = 0;
        // Not through nix, which has no name for a real-time signal.
        // SAFETY: the call writes one integer.
        let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG | libc::WUNTRACED) };
        match pid {
            ..=0 => return None,
            _ if pid != command.as_raw() => {}
            _ if libc::WIFSTOPPED(status) => channel.send(Report::Stopped),
            _ if libc::WIFSIGNALED(status) => return Some(128 + libc::WTERMSIG(status) as u8),
            _ => return Some(libc::WEXITSTATUS(status) as u8),
        }
    }
}
