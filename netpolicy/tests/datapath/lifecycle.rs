//! Starting, losing and adopting a network.

use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use postern_harness::{Process, TIMEOUT, wait_until};
use postern_netpolicy::{GATEWAY_V4, Link, Namespace, Network, NetworkError, SavedNames};

use crate::sandbox::{ID, Sandbox, in_world, ip, rules};

async fn adopt(
    sandbox: &Sandbox,
    namespace: &Namespace,
    policy: &str,
) -> Result<Network, NetworkError> {
    let (link, names) = (
        Link::Adopt(namespace.clone()),
        sandbox.network.saved_names(),
    );
    Network::start(
        ID,
        link,
        rules(policy).unwrap(),
        names,
        sandbox.services.clone(),
    )
    .await
}

/// Runs `nft`, which holds what the commands create for as long as it lives.
fn hold_table(namespace: &Namespace, commands: &str) -> Result<Process> {
    let namespace = postern_harness::Namespace::from_fd(namespace)?;
    let mut nft = namespace.command("nft");
    let mut nft = Process::spawn(nft.arg("-i").stdin(Stdio::piped()).stdout(Stdio::null()))?;
    writeln!(nft.stdin.as_mut().unwrap(), "{commands}")?;
    postern_harness::wait_until_blocking("nft owns the table", || {
        let listing = namespace
            .command("nft")
            .args(["list", "ruleset"])
            .output()
            .unwrap();
        String::from_utf8_lossy(&listing.stdout).contains("flags owner")
    })?;
    Ok(nft)
}

/// A child that another test is starting has copies of the closed sockets, until it executes.
async fn wait_until_refused(sandbox: &Sandbox, target: SocketAddr) -> Result<()> {
    wait_until("the connection is refused", || {
        let dial = || std::net::TcpStream::connect_timeout(&target, TIMEOUT);
        let dialled = sandbox.guest.run_blocking(dial);
        dialled.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    })
    .await
}

#[test]
fn nothing_passes_without_a_gateway_until_one_adopts_the_namespace() -> Result<()> {
    in_world(async |world| {
        let (tcp, udp) = (
            world.tcp_echo(([192, 0, 2, 10], 22))?,
            world.udp_echo(([192, 0, 2, 10], 7))?,
        );
        world.dns().add("a.example.test", ip("192.0.2.10"));
        let mut sandbox = Sandbox::start(world, "default: allow").await?;
        sandbox.resolve("a.example.test").await?;
        let namespace = sandbox.network.namespace().clone();
        assert!(
            adopt(&sandbox, &namespace, "{}").await.is_err(),
            "it is still served"
        );
        sandbox.expect(&["192.0.2.10:22"], &[]).await?;

        sandbox.network.close().await;
        for target in [
            tcp.address(),
            (GATEWAY_V4, 53).into(),
            (GATEWAY_V4, 80).into(),
        ] {
            wait_until_refused(&sandbox, target).await?;
        }
        let socket = sandbox.udp_to(udp.address()).await?.into_std()?;
        wait_until("a datagram is refused", || {
            let sent = socket.send(b"ping");
            sent.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        })
        .await?;
        assert_eq!((tcp.connections(), udp.datagrams().len()), (0, 0));

        sandbox.network = adopt(&sandbox, &namespace, "allow: [a.example.test:22]").await?;
        sandbox
            .expect(&["192.0.2.10:22"], &["192.0.2.10:23", "192.0.2.11:22"])
            .await?;
        assert_eq!(sandbox.resolve("a.example.test").await?.len(), 1);
        assert_eq!(
            sandbox.record_of("a.example.test:23").await?.rule,
            "default"
        );
        Ok(())
    })
}

#[test]
fn adoption_waits_for_sockets_that_are_about_to_close() -> Result<()> {
    in_world(async |world| {
        let mut sandbox = Sandbox::start(world, "{}").await?;
        let namespace = sandbox.network.namespace().clone();
        let close_soon = async {
            tokio::time::sleep(Duration::from_millis(200)).await;
            sandbox.network.close().await;
        };
        let (adopted, ()) = tokio::join!(adopt(&sandbox, &namespace, "default: allow"), close_soon);
        sandbox.network = adopted?;
        sandbox.expect(&["192.0.2.10:22"], &[]).await
    })
}

#[test]
fn only_a_sandboxs_namespace_can_be_adopted() -> Result<()> {
    in_world(async |world| {
        let sandbox = Sandbox::start(world, "{}").await?;
        let error = adopt(&sandbox, &sandbox.guest, "{}").await.err().unwrap();
        assert!(
            error.to_string().contains("no link to a sandbox"),
            "{error}"
        );
        Ok(())
    })
}

#[test]
fn rules_that_the_kernel_refuses_fail_a_reload_and_a_start() -> Result<()> {
    in_world(async |world| {
        world.dns().add("a.example.test", ip("192.0.2.10"));
        let sandbox = Sandbox::start(world, "allow: []").await?;
        let namespace = sandbox.network.namespace().clone();
        let _owner = hold_table(
            &namespace,
            "flush ruleset; add table inet postern { flags owner; }",
        )?;

        let reload = sandbox.network.apply(rules("default: allow")?).await;
        assert!(
            matches!(reload, Err(NetworkError::RulesRefused(_))),
            "{reload:?}"
        );
        assert!(
            sandbox.resolve("a.example.test").await?.is_empty(),
            "the old rules stay"
        );

        sandbox.network.close().await;
        let start = adopt(&sandbox, &namespace, "default: allow").await;
        assert!(matches!(start, Err(NetworkError::RulesRefused(_))));
        wait_until_refused(&sandbox, (GATEWAY_V4, 53).into()).await
    })
}

#[test]
fn closing_ends_the_calls_that_wait() -> Result<()> {
    in_world(async |world| {
        let network = Sandbox::start(world, "{}").await?.network;
        let mut buffer = [0; 16];
        let (accepted, received, ()) = tokio::join!(
            network.accept(),
            network.receive(&mut buffer),
            network.close()
        );
        assert!(accepted.is_err() && received.is_err());
        assert!(matches!(
            network.apply(rules("{}")?).await,
            Err(NetworkError::Closed)
        ));
        network.close().await;
        Ok(())
    })
}

#[test]
fn dropping_leaves_no_task_socket_or_namespace() -> Result<()> {
    in_world(async |world| {
        let services = Sandbox::start(world, "{}").await?.services;
        let sandbox = Sandbox::with(services, "default: allow", SavedNames::default()).await?;
        let _unaccepted = sandbox.dial("192.0.2.1:80".parse()?).await?;
        let _idle_dns = sandbox.dial((GATEWAY_V4, 53).into()).await?;
        let Sandbox {
            network,
            guest,
            services,
        } = sandbox;
        drop(network);

        wait_until("no task holds the log", || {
            Arc::strong_count(&services.log) == 1
        })
        .await?;
        // The pair goes with the gateway's namespace, which any socket in it would keep alive.
        let link = || guest.run_blocking(|| Ok(nix::net::if_::if_nametoindex("eth0")?));
        wait_until("the link is gone", || link().is_err()).await
    })
}
