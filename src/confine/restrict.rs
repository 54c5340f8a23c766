//! What a confined command loses beside its view: capabilities, some system calls, and the host's
//! sockets and files that a path or a descriptor could still lead to.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;

use anyhow::Result;
use landlock::{
    AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr,
};
use nix::unistd::{Gid, Uid, setresgid, setresuid};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

use super::spec::Spec;

/// Marks the calls of the x32 interface, which has the same architecture but other numbers.
const X32: i64 = 0x4000_0000;
const X32_IOCTL: i64 = X32 + 514;

pub struct Restrictions {
    /// For the user who called sudo.
    identity: Option<(Uid, Gid)>,
    filter: BpfProgram,
    landlock: Option<RulesetCreated>,
}

impl Restrictions {
    /// Call it in the command's root.
    pub fn prepare(spec: &Spec) -> Result<Restrictions> {
        let account = &spec.account;
        Ok(Restrictions {
            identity: account.groups.as_ref().map(|_| (account.uid, account.gid)),
            filter: filter()?,
            landlock: supports(AccessFs::Refer)
                .then(|| ruleset(spec))
                .transpose()?,
        })
    }

    /// Whether the kernel refuses the command every socket that it has not bound itself.
    pub fn stop_sockets(&self) -> bool {
        supports(AccessFs::ResolveUnix)
    }

    /// To the calling process, for good.
    pub fn apply(&mut self) -> io::Result<()> {
        postern_vmm_worker::drop_capabilities(|| match self.identity {
            Some((uid, gid)) => setresgid(gid, gid, gid).and_then(|()| setresuid(uid, uid, uid)),
            None => Ok(()),
        })?;
        if let Some(landlock) = self.landlock.take() {
            landlock.restrict_self().map_err(io::Error::other)?;
        }
        seccompiler::apply_filter(&self.filter).map_err(io::Error::other)
    }
}

/// No namespace separates these from the host: its keyrings, and its hypervisor's sockets, which
/// io_uring can open too. A terminal that is passed as a file could be typed into.
fn filter() -> seccompiler::Result<BpfProgram> {
    let is = |argument, value| {
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value);
        SeccompRule::new(vec![condition?])
    };
    let typing = vec![is(1, libc::TIOCSTI)?, is(1, libc::TIOCLINUX)?];
    let mut calls = BTreeMap::from([(libc::SYS_ioctl, typing.clone()), (X32_IOCTL, typing)]);
    for (call, rules) in [
        (libc::SYS_add_key, vec![]),
        (libc::SYS_io_uring_setup, vec![]),
        (libc::SYS_keyctl, vec![]),
        (libc::SYS_request_key, vec![]),
        (libc::SYS_socket, vec![is(0, libc::AF_VSOCK as u64)?]),
    ] {
        calls.extend([(call, rules.clone()), (call | X32, rules)]);
    }
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    Ok(SeccompFilter::new(calls, SeccompAction::Allow, refuse, TargetArch::x86_64)?.try_into()?)
}

fn supports(access: AccessFs) -> bool {
    let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    ruleset.handle_access(access).is_ok()
}

/// Writing is allowed within the root, where the mounts decide. That leaves out a file that is
/// passed as stdin, which `/proc/self/fd` would open again for writing.
fn ruleset(spec: &Spec) -> Result<RulesetCreated> {
    let writing = AccessFs::WriteFile | AccessFs::Truncate;
    let handled =
        Ruleset::default().handle_access(writing | AccessFs::Refer | AccessFs::ResolveUnix)?;
    let root = PathBeneath::new(PathFd::new("/")?, writing | AccessFs::Refer);
    let mut ruleset = handled.create()?.add_rule(root)?;
    for stream in [io::stdout().as_fd(), io::stderr().as_fd()] {
        let stream = File::from(stream.try_clone_to_owned()?);
        let kind = stream.metadata()?.file_type();
        if kind.is_file() || kind.is_char_device() {
            // A file in memory has no path for a rule, and needs none.
            let _ = (&mut ruleset).add_rule(PathBeneath::new(stream, writing));
        }
    }
    for share in &spec.shares {
        if share
            .source
            .metadata()
            .is_ok_and(|it| it.file_type().is_socket())
        {
            let socket = PathBeneath::new(PathFd::new(&share.source)?, AccessFs::ResolveUnix);
            ruleset = ruleset.add_rule(socket)?;
        }
    }
    Ok(ruleset)
}
