//! The machine-wide state that the gateway sets.

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::time::{TimeVal, TimeValLike};
use nix::time::{ClockId, clock_settime};

use crate::console::Step;
use crate::devices;

// From linux/random.h.
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// A trait, so that tests can run the agent without setting their host's clock.
pub trait Kernel: Send + Sync {
    fn set_clock(&self, since_epoch: Duration) -> io::Result<()>;
    /// Runs the clock a little faster or slower, until it has gained this much.
    fn slew_clock(&self, micros: i64) -> io::Result<()>;
    /// Every random byte read after this returns depends on `entropy`.
    fn reseed(&self, entropy: &[u8]) -> io::Result<()>;
    fn set_hostname(&self, name: &str) -> io::Result<()>;
    /// Fails the programs' TCP connections to anything outside the machine.
    fn abort_connections(&self) -> io::Result<()>;
}

pub(crate) struct Linux;

impl Kernel for Linux {
    fn set_clock(&self, since_epoch: Duration) -> io::Result<()> {
        clock_settime(ClockId::CLOCK_REALTIME, since_epoch.into()).step("set the clock")
    }

    fn slew_clock(&self, micros: i64) -> io::Result<()> {
        let change = TimeVal::microseconds(micros);
        // SAFETY: the call reads one timeval, and takes null for the one that it would write.
        let slewed = unsafe { libc::adjtime(change.as_ref(), std::ptr::null_mut()) };
        Errno::result(slewed).map(drop).step("correct the clock")
    }

    fn reseed(&self, entropy: &[u8]) -> io::Result<()> {
        let random = devices::RANDOM.file()?;
        let bytes = i32::try_from(entropy.len()).map_err(io::Error::other)?;
        let bits = bytes.saturating_mul(8);
        let pool_info = [&bits.to_ne_bytes(), &bytes.to_ne_bytes(), entropy].concat();
        // SAFETY: `pool_info` is a struct rand_pool_info followed by as many bytes as it declares.
        let added = unsafe { libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, pool_info.as_ptr()) };
        Errno::result(added).step("add entropy")?;
        // Otherwise forks would share the generator's key until its next scheduled reseed.
        // SAFETY: this request takes no argument.
        let reseeded = unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG, 0) };
        Errno::result(reseeded).map(drop).step("reseed")
    }

    fn set_hostname(&self, name: &str) -> io::Result<()> {
        nix::unistd::sethostname(name).step("set the host name")
    }

    fn abort_connections(&self) -> io::Result<()> {
        super::sockets::abort_outside_connections().step("abort old connections")
    }
}
