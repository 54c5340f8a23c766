//! A running `postern forward`, and blocking sockets that give up in good time.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;

use postern_harness::{TIMEOUT, World};

use crate::support::{Run, Started, wait_until};

pub struct Forwarder<'world> {
    world: &'world World,
    pub address: SocketAddr,
    pub command: Started,
}

impl<'world> Forwarder<'world> {
    pub fn start(world: &'world World, mut command: Command) -> Self {
        let mut command = command.start();
        wait_until("`forward` listens", || {
            assert!(command.is_running(), "{}", command.stderr_so_far());
            command.stdout_so_far().ends_with('\n')
        });
        let address = command.stdout_so_far().trim().parse().unwrap();
        Forwarder {
            world,
            address,
            command,
        }
    }

    pub fn connect(&self) -> TcpStream {
        self.try_connect().unwrap()
    }

    /// A reset can come before `connect` has returned.
    pub fn try_connect(&self) -> std::io::Result<TcpStream> {
        let host = self.world.host();
        host.enter(|| TcpStream::connect(self.address)).map(bounded)
    }

    /// The client's end and the server's.
    pub fn join(&self, server: &TcpListener) -> (TcpStream, TcpStream) {
        (self.connect(), accept(server))
    }

    #[track_caller]
    pub fn says(&self, text: &str) {
        wait_until(text, || self.command.stderr_so_far().contains(text));
    }
}

pub fn accept(listener: &TcpListener) -> TcpStream {
    listener.set_nonblocking(true).unwrap();
    let mut accepted = None;
    wait_until("a connection arrives", || {
        accepted = listener.accept().ok();
        accepted.is_some()
    });
    bounded(accepted.unwrap().0)
}

fn bounded(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.set_write_timeout(Some(TIMEOUT)).unwrap();
    stream
}
