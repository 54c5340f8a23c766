//! The WebSocket route, and who may use it.

use std::io::{Read, Write};

use futures_util::{SinkExt, StreamExt};
use postern_harness::{World, within_deadline};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{WebSocketStream, client_async};

use super::forwarder::{Forwarder, accept};
use super::{assert_reset, rest_of};
use crate::support::Guarded;
use crate::support::{Gateway, Run, assert_contains};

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
fn a_tunnel_needs_the_exec_scope_and_ends_with_its_key() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    let sandbox = Guarded::start(&gateway, "--name box");
    let server = sandbox.listen("0.0.0.0:9000");
    let with_key = |flags: &str, ports: &[&str]| {
        let mut forward = gateway.command(&["forward", "box"]);
        forward
            .env(
                "POSTERN_API_KEY",
                gateway.run(&format!("key create {flags}")),
            )
            .args(ports);
        forward
    };
    for (flags, complaint) in [
        ("--scope read", "exec"),
        ("--scope exec --owner other", "box"),
    ] {
        let refused = with_key(flags, &["9000", "--stdio"]).finish();
        assert_contains(&refused.expect_code(1).stderr, complaint);
    }

    let bound = Forwarder::start(&world, with_key("--scope exec --policy open", &["0:9000"]));
    let (client, _guest) = bound.join(&server);
    gateway.run("policy apply box none");
    assert_reset(&client);

    let forwarder = Forwarder::start(&world, with_key("--scope exec --name brief", &["9000"]));
    let (mut client, mut guest) = forwarder.join(&server);
    guest.write_all(b"!").unwrap();
    client.read_exact(&mut [0]).unwrap();
    let keys: Vec<serde_json::Value> = serde_json::from_str(&gateway.run("key ls --json")).unwrap();
    let key = keys.iter().find(|key| key["name"] == "brief").unwrap();
    gateway.run(&format!("key rm {}", key["id"].as_str().unwrap()));
    assert_reset(&client);
    assert_reset(&guest);
    assert_contains(
        &forwarder.command.finish().expect_code(1).stderr,
        "no longer valid",
    );
}
