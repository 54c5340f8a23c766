//! `postern forward`: raw TCP to a sandbox's port.

pub mod forwarder;
mod route;
mod ssh;

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv6Addr, Shutdown, TcpStream};
use std::process::Stdio;
use std::time::Duration;

use postern_harness::{Process, World};

use crate::support::{Gateway, Guarded, assert_contains, wait_until};
use forwarder::{Forwarder, accept};

fn forward<'world>(world: &'world World, gateway: &Gateway, ports: &str) -> Forwarder<'world> {
    Forwarder::start(world, gateway.command(&["forward", "box", ports]))
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(7).fill(&mut bytes);
    bytes
}

fn rest_of(mut stream: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).unwrap();
    bytes
}

/// Sends `bytes` and a half-close from one end, and checks them at the other.
fn pass(bytes: &[u8], mut from: &TcpStream, to: &TcpStream) {
    std::thread::scope(|scope| {
        scope.spawn(move || {
            from.write_all(bytes).unwrap();
            from.shutdown(Shutdown::Write).unwrap();
        });
        assert!(rest_of(to) == bytes, "the bytes differ");
    });
}

/// Writes until the connection takes no more, then half-closes it. Returns what it took.
fn fill(mut writer: &TcpStream) -> Vec<u8> {
    const FAR_BEYOND_BUFFERS: usize = 256 << 20;
    writer
        .set_write_timeout(Some(Duration::from_secs(1)))
        .unwrap();
    let (block, mut sent) = (noise(1 << 16), Vec::new());
    while let Ok(length) = writer.write(&block) {
        sent.extend_from_slice(&block[..length]);
        assert!(
            sent.len() < FAR_BEYOND_BUFFERS,
            "nothing holds the writer up"
        );
    }
    writer.shutdown(Shutdown::Write).unwrap();
    sent
}

#[track_caller]
fn assert_reset(mut stream: &TcpStream) {
    let error = stream.read_to_end(&mut Vec::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}

#[test]
fn connections_keep_their_bytes_half_closes_and_resets() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let sandbox = Guarded::start(&gateway, "--name box");
    let server = sandbox.listen("127.0.0.1:5432");
    let mut forwarder = forward(&world, &gateway, "5432");
    assert_eq!(forwarder.address.to_string(), "127.0.0.1:5432");

    let bytes = noise(3_000_000);
    let (client, guest) = forwarder.join(&server);
    pass(&bytes, &client, &guest);
    pass(&bytes, &guest, &client);
    let (client, guest) = forwarder.join(&server);
    pass(&bytes, &guest, &client);
    pass(&bytes, &client, &guest);

    let many: Vec<_> = (0..50).map(|_| forwarder.join(&server)).collect();
    for (index, (client, guest)) in many.iter().enumerate().rev() {
        pass(format!("from {index}").as_bytes(), client, guest);
        pass(format!("to {index}").as_bytes(), guest, client);
    }
    forwarder.address.set_ip(Ipv6Addr::LOCALHOST.into());
    let (client, guest) = forwarder.join(&server);
    pass(b"over IPv6", &client, &guest);
    assert!(!forwarder.command.stderr_so_far().contains("postern:"));

    // Closing a socket with unread bytes resets its connection.
    let (client, guest) = forwarder.join(&server);
    for (quitter, mut other) in [(guest, client), forwarder.join(&server)] {
        other.write_all(b"unread").unwrap();
        quitter.peek(&mut [0]).unwrap();
        drop(quitter);
        assert_reset(&other);
    }
}

#[test]
fn a_reader_that_stalls_holds_up_its_writer_and_nobody_else() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let sandbox = Guarded::start(&gateway, "--name box");
    let server = sandbox.listen("0.0.0.0:9000");
    let forwarder = forward(&world, &gateway, "0:9000");

    let (client, guest) = forwarder.join(&server);
    let sent = [&client, &guest].map(fill);
    let (other_client, other_guest) = forwarder.join(&server);
    pass(b"meanwhile", &other_client, &other_guest);
    for (reader, sent) in [&guest, &client].into_iter().zip(sent) {
        assert!(rest_of(reader) == sent, "the bytes differ");
    }
}

#[test]
fn stdio_carries_one_connection() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let sandbox = Guarded::start(&gateway, "--name box");
    let server = sandbox.listen("[::1]:2222");
    let mut command = gateway.command(&["forward", "box", "2222", "--stdio"]);
    let mut child = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped())).unwrap();

    let mut guest = accept(&server);
    guest.write_all(b"\0\xff greeting").unwrap();
    guest.shutdown(Shutdown::Write).unwrap();
    let stdout = child.stdout.take().unwrap();
    let reading = std::thread::spawn(|| rest_of(stdout));
    wait_until("stdout ends while stdin is open", || reading.is_finished());
    assert_eq!(reading.join().unwrap(), b"\0\xff greeting");
    child.stdin.take().unwrap().write_all(b"answer").unwrap();
    assert_eq!(rest_of(&guest), b"answer");
    wait_until("it exits", || child.try_wait().unwrap().is_some());
    assert!(child.wait().unwrap().success());
}

#[test]
fn failures_are_explained_and_a_kill_ends_it() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let sandbox = Guarded::start(&gateway, "--name box");
    for (ports, complaint) in [
        ("49983", "agent"),
        ("1:049983", "agent"),
        ("0", "1 to 65535"),
        ("70000", "1 to 65535"),
        ("host:80", "LOCAL is a port"),
    ] {
        let refused = gateway.attempt(&format!("forward box {ports}"));
        assert_contains(&refused.expect_code(2).stderr, complaint);
    }
    gateway.refuses("forward missing 80", "missing");
    gateway.refuses("forward box 7070", "cannot listen on local port 7070");
    gateway.refuses("forward box 1:80 --stdio", "no local port");
    gateway.refuses("forward box 80 --stdio", "nothing listens on port 80");

    let forwarder = forward(&world, &gateway, "0:9000");
    let read = forwarder.try_connect().and_then(|mut it| it.read(&mut [0]));
    assert_eq!(read.unwrap_err().kind(), ErrorKind::ConnectionReset);
    forwarder.says("nothing listens on port 9000");
    let server = sandbox.listen("0.0.0.0:9000");
    let (mut client, mut guest) = forwarder.join(&server);
    guest.write_all(b"!").unwrap();
    client.read_exact(&mut [0]).unwrap();
    gateway.run("kill box");
    assert_reset(&client);
    // It may have looked while the kill was under way; if so, the next connection tells it.
    let _next = world.host().enter(|| TcpStream::connect(forwarder.address));
    assert_contains(
        &forwarder.command.finish().expect_code(1).stderr,
        "frozen or killed",
    );
}

#[test]
fn a_connection_wakes_a_vm_and_keeps_it_awake_until_a_freeze() {
    const ECHO: &str = "import socket, threading
server = socket.create_server(('127.0.0.1', 9000))
def echo(peer):
    while data := peer.recv(100):
        peer.sendall(data)
    peer.close()
while True:
    threading.Thread(target=echo, args=[server.accept()[0]]).start()";
    let echoes = |mut stream: &TcpStream| {
        stream.write_all(b"!").is_ok() && stream.read_exact(&mut [0]).is_ok()
    };
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name box --idle 2s");
    gateway.detach("box", &["python3", "-c", ECHO]);
    let forwarder = forward(&world, &gateway, "0:9000");
    wait_until("the server listens", || {
        forwarder.try_connect().is_ok_and(|it| echoes(&it))
    });
    wait_until("the idle freeze", || gateway.state("box") == "frozen");

    let client = forwarder.connect();
    assert!(echoes(&client));
    // Twice the idle time, in silence.
    std::thread::sleep(Duration::from_secs(4));
    assert_eq!(gateway.state("box"), "running");
    assert!(echoes(&client));

    gateway.run("freeze box");
    assert_reset(&client);
    forwarder.says("frozen or killed");
    let client = forwarder.connect();
    pass(b"awake again", &client, &client);
}

#[test]
#[ignore = "slow: make test-full"]
fn quiet_and_stalled_connections_outlast_the_front_door_s_timeouts() {
    const BEYOND_THE_IDLE_TIMEOUT: Duration = Duration::from_secs(80);
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let sandbox = Guarded::start(&gateway, "--name box");
    let server = sandbox.listen("0.0.0.0:9000");
    let forwarder = forward(&world, &gateway, "0:9000");
    let [quiet, upload, download] = [(); 3].map(|()| forwarder.join(&server));
    let stalled = [(&upload.0, &upload.1), (&download.1, &download.0)]
        .map(|(writer, reader)| (fill(writer), reader));

    std::thread::sleep(BEYOND_THE_IDLE_TIMEOUT);
    pass(b"still here", &quiet.0, &quiet.1);
    pass(b"so am I", &quiet.1, &quiet.0);
    for (sent, reader) in stalled {
        assert!(rest_of(reader) == sent, "the bytes differ");
    }
}
