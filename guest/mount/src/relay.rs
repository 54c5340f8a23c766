//! Passes the kernel's requests to the gateway, and sends the unanswered ones again after a cut.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt};
use parking_lot::Mutex;
use postern_protocol::volumes::{
    ACCEPTED, FORMAT, Header, Hello, MAX_MESSAGE_BYTES, REPEATED_AT, REPLY_HEADER_BYTES, opcode,
    reply_header,
};

use crate::Connect;
use crate::reply::Reply;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// A gateway that has crashed says nothing to a request that it had taken.
const PROBE_AFTER_SECONDS: u32 = 5;
/// struct fuse_open_out, with no handle and no flag.
const OPENED: [u8; 16] = [0; 16];

pub struct Relay {
    device: File,
    volume: String,
    /// Held from noting a request to sending it, so that each connection carries it once.
    gateway: Mutex<Link>,
    /// By their numbers, which rise. Each is as it would be sent now.
    unanswered: Mutex<BTreeMap<u64, Vec<u8>>>,
    /// How often each node is open, or being opened.
    open: Mutex<HashMap<u64, u32>>,
    is_unmounted: AtomicBool,
}

enum Link {
    Cut,
    Open(TcpStream),
    Refused,
}

impl Relay {
    pub(crate) fn new(device: File, volume: String) -> Relay {
        Relay {
            device,
            volume,
            gateway: Mutex::new(Link::Cut),
            unanswered: Mutex::default(),
            open: Mutex::default(),
            is_unmounted: AtomicBool::new(false),
        }
    }

    /// On two threads, which end when the volume is unmounted.
    pub fn start(self, connect: Connect, sole_owner: Option<(u32, u32)>) -> io::Result<()> {
        let requests = Arc::new(self);
        let replies = requests.clone();
        thread::Builder::new().spawn(move || replies.stay_connected(connect, sole_owner))?;
        thread::Builder::new().spawn(move || requests.pass_requests())?;
        Ok(())
    }

    fn pass_requests(&self) {
        let mut buffer = vec![0; MAX_MESSAGE_BYTES];
        loop {
            match (&self.device).read(&mut buffer) {
                Ok(length) => self.pass_request(&buffer[..length]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(_) => break,
            }
        }
        self.is_unmounted.store(true, Relaxed);
        if let Link::Open(gateway) = &*self.gateway.lock() {
            let _ = gateway.shutdown(Shutdown::Both);
        }
    }

    fn pass_request(&self, request: &[u8]) {
        let Some(header) = Header::of(request) else {
            return;
        };
        let link = self.gateway.lock();
        match header.opcode {
            opcode::FORGET | opcode::BATCH_FORGET | opcode::INTERRUPT => return,
            opcode::OPENDIR => return self.answer(header.unique, 0, &OPENED),
            opcode::RELEASEDIR => return self.answer(header.unique, 0, &[]),
            opcode::RELEASE if !self.close(header.node) => {
                return self.answer(header.unique, 0, &[]);
            }
            opcode::OPEN => *self.open.lock().entry(header.node).or_default() += 1,
            _ => {}
        }
        if let Link::Refused = *link {
            return self.answer(header.unique, -(Errno::EACCES as i32), &[]);
        }
        let mut kept = request.to_vec();
        kept[REPEATED_AT] = matches!(*link, Link::Open(_)).into();
        self.unanswered.lock().insert(header.unique, kept);
        if let Link::Open(gateway) = &*link {
            // The other thread notices a failure too.
            let _ = (&*gateway).write_all(request);
        }
    }

    /// Whether that was the node's last user.
    fn close(&self, node: u64) -> bool {
        let mut open = self.open.lock();
        let users = open.remove(&node).unwrap_or(1) - 1;
        open.extend((users > 0).then_some((node, users)));
        users == 0
    }

    fn answer(&self, unique: u64, status: i32, body: &[u8]) {
        let _ = (&self.device).write(&[&reply_header(unique, status, body.len()), body].concat());
    }

    fn stay_connected(&self, connect: Connect, sole_owner: Option<(u32, u32)>) {
        let mut pause = FIRST_PAUSE;
        while !self.is_unmounted.load(Relaxed) {
            match self.greet(connect, sole_owner) {
                Ok(Some(gateway)) => {
                    self.converse(&gateway);
                    pause = FIRST_PAUSE;
                }
                Ok(None) => return self.refuse_all(),
                Err(_) => pause = MAX_PAUSE.min(2 * pause),
            }
            thread::sleep(pause);
        }
    }

    /// `None` if the sandbox may not mount the volume.
    fn greet(
        &self,
        connect: Connect,
        sole_owner: Option<(u32, u32)>,
    ) -> io::Result<Option<TcpStream>> {
        let mut gateway = connect()?;
        gateway.set_nodelay(true)?;
        setsockopt(&gateway, sockopt::KeepAlive, &true)?;
        setsockopt(&gateway, sockopt::TcpKeepIdle, &PROBE_AFTER_SECONDS)?;
        setsockopt(&gateway, sockopt::TcpKeepInterval, &PROBE_AFTER_SECONDS)?;
        let hello = serde_json::to_vec(&Hello {
            format: FORMAT,
            volume: self.volume.clone(),
            open: self.open.lock().keys().copied().collect(),
            sole_owner,
        })?;
        let length = (size_of::<u32>() + hello.len()) as u32;
        gateway.write_all(&[&length.to_le_bytes()[..], &hello].concat())?;
        let mut answer = [0];
        gateway.read_exact(&mut answer)?;
        Ok((answer == [ACCEPTED]).then_some(gateway))
    }

    /// Until the connection is cut.
    fn converse(&self, gateway: &TcpStream) {
        thread::scope(|scope| {
            // Beside the reading, or each side could wait for the other to make room.
            if thread::Builder::new()
                .spawn_scoped(scope, || self.resume(gateway))
                .is_ok()
            {
                let _ = self.pass_replies(gateway);
            }
            let _ = gateway.shutdown(Shutdown::Both);
        });
        *self.gateway.lock() = Link::Cut;
    }

    fn resume(&self, mut gateway: &TcpStream) {
        let mut link = self.gateway.lock();
        let unanswered = Vec::from_iter(self.unanswered.lock().values_mut().map(|request| {
            let sent = request.clone();
            request[REPEATED_AT] = 1;
            sent
        }));
        let resent = unanswered.iter().try_for_each(|it| gateway.write_all(it));
        match resent.and_then(|()| gateway.try_clone()) {
            Ok(gateway) if !self.is_unmounted.load(Relaxed) => *link = Link::Open(gateway),
            _ => drop(gateway.shutdown(Shutdown::Both)),
        }
    }

    fn pass_replies(&self, gateway: &TcpStream) -> io::Result<()> {
        let mut reply = Reply::new();
        loop {
            reply.receive(gateway)?;
            let has_failed = number_at(&reply.bytes, 0) >> 32 != 0;
            let request = self.unanswered.lock().remove(&number_at(&reply.bytes, 8));
            match request.and_then(|it| Header::of(&it)) {
                Some(it) if it.opcode == opcode::OPEN && has_failed => _ = self.close(it.node),
                Some(it) if it.opcode == opcode::CREATE && !has_failed => {
                    *self
                        .open
                        .lock()
                        .entry(number_at(&reply.bytes, REPLY_HEADER_BYTES))
                        .or_default() += 1;
                }
                _ => {}
            }
            reply.deliver(&self.device);
        }
    }

    fn refuse_all(&self) {
        *self.gateway.lock() = Link::Refused;
        for unique in std::mem::take(&mut *self.unanswered.lock()).into_keys() {
            self.answer(unique, -(Errno::EACCES as i32), &[]);
        }
    }
}

fn number_at(buffer: &[u8], at: usize) -> u64 {
    buffer[at..]
        .first_chunk()
        .copied()
        .map_or(0, u64::from_le_bytes)
}
