//! Other tests rely on the world being closed and on its mocks noticing traffic.

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use postern_harness::{DnsRecord, HOST_V4, HOST_V6, Process, World, within_deadline};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};

fn curl(world: &World, arguments: &[&str]) -> Result<String> {
    let mut curl = world.host().command("curl");
    curl.args(["-sS", "--max-time", "60", "--cacert"]);
    curl.arg(world.ca().file()).args(arguments);
    world.use_dns_server(&mut curl, world.dns().address().ip())?;
    let output = curl.output()?;
    Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
}

#[test]
fn neither_side_has_a_default_route() -> Result<()> {
    let world = World::start()?;
    for side in [world.host(), world.internet()] {
        let mut ip = side.command("ip");
        let routes = ip.args(["route", "show", "table", "all"]).output()?;
        let routes = String::from_utf8(routes.stdout)?;
        assert!(routes.contains("192.0.2.0/24"), "{routes}");
        assert!(!routes.contains("default"), "{routes}");
    }
    Ok(())
}

#[test]
fn mocks_answer_in_every_range_and_on_added_addresses() -> Result<()> {
    let world = World::start()?;
    world.add_private_address("10.1.2.3".parse()?)?;
    world.add_private_address("fd00:1::3".parse()?)?;
    let public = ["192.0.2.1", "198.51.100.7", "203.0.113.9", "2001:db8:5::1"];
    for address in public.into_iter().chain(["10.1.2.3", "fd00:1::3"]) {
        let ip: IpAddr = address.parse()?;
        let (tcp, udp) = (
            world.tcp_greeter((ip, 22), b"hi ")?,
            world.udp_echo((ip, 7))?,
        );
        world.run(within_deadline(address, async {
            let mut stream = tokio::spawn(TcpStream::connect(tcp.address())).await??;
            stream.write_all(b"there").await?;
            stream.shutdown().await?;
            let mut heard = String::new();
            stream.read_to_string(&mut heard).await?;
            assert_eq!(heard, "hi there");

            let socket = UdpSocket::bind("[::]:0").await?;
            socket.connect(udp.address()).await?;
            socket.send(b"ping").await?;
            assert_eq!(socket.recv(&mut [0; 8]).await?, 4);
            anyhow::Ok(())
        }))??;
        assert_eq!((tcp.connections(), tcp.received()), (1, b"there".into()));
        assert_eq!(udp.datagrams(), [b"ping"]);
    }
    Ok(())
}

#[test]
fn the_internet_reaches_the_host() -> Result<()> {
    let world = World::start()?;
    for ip in [IpAddr::from(HOST_V4), HOST_V6.into()] {
        let listener = world.run(async { TcpListener::bind((ip, 0)).await?.into_std() })?;
        let connect = TcpStream::connect(listener.local_addr()?);
        let stream = world.internet().run(within_deadline("host", connect))??;
        assert_eq!(stream.peer_addr()?.ip(), ip);
    }
    Ok(())
}

#[test]
fn an_origin_demands_its_key_over_both_protocols() -> Result<()> {
    let world = World::start()?;
    let api = world.https("api.example.test").requiring_key("k").start()?;
    let url = "https://api.example.test/";
    assert_eq!(curl(&world, &["--http1.1", url])?, "missing or wrong key");
    let keyed = ["--http2", "--oauth2-bearer", "k", "-d", "data", url];
    assert_eq!(curl(&world, &keyed)?, "hello from api.example.test");

    let requests = api.requests();
    assert_eq!(requests[0].version, http::Version::HTTP_11);
    assert_eq!(requests[1].version, http::Version::HTTP_2);
    assert_eq!(requests[1].body, b"data");
    assert_eq!(requests[1].server_name.as_deref(), Some("api.example.test"));
    Ok(())
}

#[test]
fn long_answers_behind_an_alias_arrive_over_tcp() -> Result<()> {
    let world = World::start()?;
    let _site = world.http("192.0.2.1").start()?;
    let addresses = (1..100).map(|last| IpAddr::from([192, 0, 2, last]));
    world.dns().set("*.cdn.example.test", 5, addresses);
    let alias = DnsRecord::Cname("a.cdn.example.test".into());
    world.dns().add("www.example.test", alias);
    assert_eq!(curl(&world, &["www.example.test"])?, "hello from 192.0.2.1");
    assert!(world.dns().queries().iter().any(|query| query.over_tcp));
    Ok(())
}

#[test]
fn a_dropped_process_is_gone() -> Result<()> {
    let world = World::start()?;
    let process = Process::spawn(world.internet().command("sleep").arg("600"))?;
    let entry = format!("/proc/{}", process.id());
    assert!(Path::new(&entry).exists());
    drop(process);
    assert!(!Path::new(&entry).exists());
    Ok(())
}
