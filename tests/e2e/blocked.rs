//! The line that ends a command which the policy has blocked.

use std::time::Duration;

use postern_harness::World;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{Gateway, Run, assert_contains};

/// Passes connections on to the gateway, and holds back each request for the log.
async fn delay_log_requests(listener: TcpListener) {
    while let Ok((mut client, _)) = listener.accept().await {
        tokio::spawn(async move {
            let mut gateway = TcpStream::connect("127.0.0.1:7070").await.unwrap();
            let ((mut requests, mut to_client), (mut answers, mut to_gateway)) =
                (client.split(), gateway.split());
            let forward = async {
                let mut chunk = [0; 4096];
                while let Ok(length @ 1..) = requests.read(&mut chunk).await {
                    if chunk.starts_with(b"GET /log") {
                        tokio::time::sleep(Duration::from_secs(3)).await;
                    }
                    let _ = to_gateway.write_all(&chunk[..length]).await;
                }
            };
            tokio::select! {
                () = forward => {}
                _ = tokio::io::copy(&mut answers, &mut to_client) => {}
            }
        });
    }
}

#[test]
fn it_names_just_this_commands_denials_however_slow_the_way_to_the_gateway() {
    let world = World::start().unwrap();
    let gateway = Gateway::start(&world);
    gateway.run("create --name box --policy none");
    gateway
        .attempt("exec box -- curl 192.0.2.1:1")
        .expect_code(7);

    let mut exec = gateway.command(&["exec", "box", "--", "curl", "192.0.2.1:2"]);
    exec.env("POSTERN_URL", "http://127.0.0.1:7071")
        .env("POSTERN_API_KEY", gateway.key());
    let said = world.run(async {
        let listener = TcpListener::bind("127.0.0.1:7071").await.unwrap();
        tokio::spawn(delay_log_requests(listener));
        exec.finish().expect_code(7).stderr
    });
    assert_contains(&said, "the policy blocked 192.0.2.1:2");
    assert!(!said.contains("192.0.2.1:1"), "{said}");
}
