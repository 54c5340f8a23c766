//! A `guard` sandbox whose servers are the test's own sockets.

use std::fs::File;
use std::net::TcpListener;

use crate::Namespace;

use super::{Gateway, Run, Started, wait_until};

pub struct Guarded {
    pub network: Namespace,
    _command: Started,
}

impl Guarded {
    pub fn start(gateway: &Gateway, flags: &str) -> Guarded {
        let mut command = gateway.guard(flags, "echo; exec sleep 3600").start();
        wait_until("the guarded command starts", || {
            assert!(command.is_running(), "{}", command.stderr_so_far());
            command.stdout_so_far().ends_with('\n')
        });
        let path = format!("/proc/{}/ns/net", command.descendants().last().unwrap());
        Guarded {
            network: Namespace::from_fd(File::open(path).unwrap()).unwrap(),
            _command: command,
        }
    }

    pub fn listen(&self, address: &str) -> TcpListener {
        self.network.enter(|| TcpListener::bind(address)).unwrap()
    }
}
