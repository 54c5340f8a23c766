//! `postern forward`: raw TCP to a sandbox's port.

pub mod forwarder;
pub mod guarded;

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv6Addr, Shutdown, TcpStream};
use std::process::Stdio;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use postern_harness::{Process, World, within_deadline};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{WebSocketStream, client_async};

use crate::support::{Gateway, Run, assert_contains, binary, wait_until};
use forwarder::{Forwarder, accept};
use guarded::Guarded;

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
    const FAR_BEYOND_BUFFERS: usize = 256 << 20;
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let sandbox = Guarded::start(&gateway, "--name box");
    let server = sandbox.listen("0.0.0.0:9000");
    let forwarder = forward(&world, &gateway, "0:9000");

    let (client, guest) = forwarder.join(&server);
    let block = noise(1 << 16);
    let sent = [&client, &guest].map(|mut writer| {
        writer
            .set_write_timeout(Some(Duration::from_secs(1)))
            .unwrap();
        let mut sent = 0;
        while let Ok(length) = writer.write(&block[sent % block.len()..]) {
            sent += length;
            assert!(sent < FAR_BEYOND_BUFFERS, "nothing holds the writer up");
        }
        writer.shutdown(Shutdown::Write).unwrap();
        sent
    });
    let (other_client, other_guest) = forwarder.join(&server);
    pass(b"meanwhile", &other_client, &other_guest);
    for (reader, sent) in [&guest, &client].into_iter().zip(sent) {
        let received = rest_of(reader);
        assert_eq!(received.len(), sent);
        assert!(
            received
                .chunks(block.len())
                .all(|part| block.starts_with(part))
        );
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
    assert_reset(&forwarder.connect());
    forwarder.says("nothing listens on port 9000");
    let server = sandbox.listen("0.0.0.0:9000");
    let (mut client, mut guest) = forwarder.join(&server);
    guest.write_all(b"!").unwrap();
    client.read_exact(&mut [0]).unwrap();
    gateway.run("kill box");
    assert_reset(&client);
    assert_contains(
        &forwarder.command.finish().expect_code(1).stderr,
        "frozen or killed",
    );
}

async fn open(port: u16, key: &str) -> Result<WebSocketStream<tokio::net::TcpStream>, u16> {
    let url = format!("ws://127.0.0.1:7070/sandboxes/box/ports/{port}/tunnel");
    let mut request = url.into_client_request().unwrap();
    let protocols = format!("postern, key.{key}").parse().unwrap();
    request
        .headers_mut()
        .insert("sec-websocket-protocol", protocols);
    let stream = tokio::net::TcpStream::connect("127.0.0.1:7070")
        .await
        .unwrap();
    match client_async(request, stream).await {
        Ok((socket, _)) => Ok(socket),
        Err(Error::Http(response)) => Err(response.status().as_u16()),
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn the_route_speaks_its_documented_protocol_to_any_client() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let sandbox = Guarded::start(&gateway, "--name box");
    let _servers = [49983, 9001].map(|port| sandbox.listen(&format!("0.0.0.0:{port}")));
    let server = sandbox.listen("0.0.0.0:9000");
    let key = gateway.key();
    let conversation = async {
        assert_eq!(open(9000, "wrong").await.err(), Some(401));
        assert_eq!(open(49983, &key).await.err(), Some(400));
        assert_eq!(open(9002, &key).await.err(), Some(502));

        let mut socket = open(9000, &key).await.unwrap();
        socket.send(Message::binary("question")).await.unwrap();
        socket.send(Message::text("eof")).await.unwrap();
        let mut guest = accept(&server);
        assert_eq!(rest_of(&guest), b"question");
        guest.write_all(b"answer").unwrap();
        drop(guest);
        for expected in [Message::binary("answer"), Message::text("eof")] {
            assert_eq!(socket.next().await.unwrap().unwrap(), expected);
        }
        let mut confused = open(9001, &key).await.unwrap();
        confused.send(Message::text("hello")).await.unwrap();
        for (mut socket, code) in [(socket, 1000), (confused, 1011)] {
            match socket.next().await.unwrap().unwrap() {
                Message::Close(Some(close)) => assert_eq!(u16::from(close.code), code),
                other => panic!("{other:?}"),
            }
        }
    };
    world
        .run(within_deadline("the conversation", conversation))
        .unwrap();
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
    wait_until("the server listens", || echoes(&forwarder.connect()));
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
fn ssh_works_through_a_local_port_and_as_a_proxy_command() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let sandbox = Guarded::start(&gateway, "--name box");
    let shell = |script: &str| {
        let mut shell = world.host().command("sh");
        shell
            .env("POSTERN_HOME", gateway.home())
            .current_dir(world.dir());
        shell.args(["-c", script]).finish()
    };
    shell("for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done").expect_code(0);
    // sshd insists on /run/sshd, which it gets in a mount namespace of its own.
    let script = "mount -t tmpfs none /run && mkdir /run/sshd && exec /usr/sbin/sshd -De \
                  -f /dev/null -h $PWD/host -o ListenAddress=127.0.0.1 -o PidFile=none \
                  -o AuthorizedKeysFile=$PWD/user.pub -o StrictModes=no -o UsePAM=yes";
    let mut sshd = sandbox.network.command("unshare");
    let sshd = sshd
        .args(["-m", "sh", "-c", script])
        .current_dir(world.dir())
        .start();
    wait_until("sshd listens", || {
        sshd.stderr_so_far().contains("Server listening")
    });

    let _forwarder = forward(&world, &gateway, "2222:22");
    let ssh = "ssh -F /dev/null -i user -o BatchMode=yes -o LogLevel=ERROR \
               -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
    let proxy = format!(
        "-o 'ProxyCommand={} forward %h %p --stdio' box",
        binary().display()
    );
    for way in ["-p 2222 127.0.0.1", &proxy] {
        let script = format!("head -c 3000000 /dev/zero | {ssh} {way} 'wc -c; exit 7'");
        let finished = shell(&script).expect_code(7);
        assert_eq!(finished.stdout.lines().last(), Some("3000000"));
        assert!(!finished.stderr.contains("postern"), "{}", finished.stderr);
    }
}
