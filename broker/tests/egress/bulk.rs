//! Large uninspected TLS transfers, which go through pipes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use anyhow::Result;

use crate::fixture::Fixture;

const NAME: &str = "a.example.test";
const MIB: usize = 1 << 20;

/// A ClientHello, and then 16 MiB in which no shift or repeat goes unnoticed.
fn transfer(fixture: &Fixture) -> Result<Vec<u8>> {
    let mut bytes = fixture.client_hello(NAME)?;
    bytes.extend((0..MIB as u128).flat_map(u128::to_le_bytes));
    Ok(bytes)
}

/// What came back, and whether it ended in good order.
fn echo(stream: &TcpStream, bytes: &[u8]) -> (Vec<u8>, bool) {
    let (mut writer, mut reader, mut echoed) = (stream, stream, Vec::new());
    std::thread::scope(|scope| {
        let sent = scope.spawn(move || {
            writer.write_all(bytes)?;
            writer.shutdown(Shutdown::Write)
        });
        let read = reader.read_to_end(&mut echoed);
        (echoed, sent.join().unwrap().is_ok() && read.is_ok())
    })
}

#[test]
fn bulk_arrives_whole_both_ways_past_a_half_close() -> Result<()> {
    let fixture = Fixture::start(&format!("allow: [{NAME}]"))?;
    let _server = fixture
        .world
        .tcp_echo((fixture.world.address_of(NAME)?, 443))?;
    let bytes = transfer(&fixture)?;
    let (echoed, is_orderly) = echo(&fixture.connect(NAME, 443)?, &bytes);
    assert!(is_orderly && echoed == bytes);
    Ok(())
}

#[test]
fn bulk_ends_with_a_reset_at_max_upload() -> Result<()> {
    let fixture = Fixture::start(&format!("allow: [{{host: {NAME}, max_upload: 8M}}]"))?;
    let server = fixture
        .world
        .tcp_echo((fixture.world.address_of(NAME)?, 443))?;
    let (_, is_orderly) = echo(&fixture.connect(NAME, 443)?, &transfer(&fixture)?);
    assert!(!is_orderly);
    assert!((1..=8 * MIB).contains(&server.received().len()));
    Ok(())
}
