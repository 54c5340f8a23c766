//! Reads the server name from a TLS ClientHello.
//!
//! rustls is not used here because it rejects hellos that it could not serve itself, while a
//! spliced connection may use any version and cipher that its two ends agree on.

use postern_netpolicy::{Host, Hostname};

const HANDSHAKE_RECORD: u8 = 0x16;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: usize = 0;
const ENCRYPTED_CLIENT_HELLO: usize = 0xfe0d;
const MAX_RECORD: usize = 16 * 1024;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct ClientHello {
    /// `None` also when the client put an address there.
    pub name: Option<Hostname>,
    /// Real and dummy ECH extensions cannot be told apart.
    pub offers_ech: bool,
}

#[derive(Debug, PartialEq)]
pub(super) struct Malformed;

/// `Ok(None)` asks for more bytes.
pub(super) fn parse(bytes: &[u8]) -> Result<Option<ClientHello>, Malformed> {
    let mut records = Reader(bytes);
    let mut message = Vec::new();
    loop {
        let Ok(&[kind, _, _, high, low]) = records.take(5) else {
            return Ok(None);
        };
        let length = usize::from(u16::from_be_bytes([high, low]));
        if kind != HANDSHAKE_RECORD || !(1..=MAX_RECORD).contains(&length) {
            return Err(Malformed);
        }
        let Ok(fragment) = records.take(length) else {
            return Ok(None);
        };
        message.extend_from_slice(fragment);
        if message[0] != CLIENT_HELLO {
            return Err(Malformed);
        }
        if let Ok(body) = Reader(&message[1..]).prefixed(3) {
            return parse_body(body).map(Some);
        }
    }
}

fn parse_body(mut body: Reader) -> Result<ClientHello, Malformed> {
    body.take(2 + 32)?; // version and random
    body.prefixed(1)?; // session id
    body.prefixed(2)?; // cipher suites
    body.prefixed(1)?; // compression methods
    let mut hello = ClientHello::default();
    if body.0.is_empty() {
        return Ok(hello);
    }
    let mut extensions = body.prefixed(2)?;
    body.finish()?;
    let mut named = false;
    while !extensions.0.is_empty() {
        let kind = extensions.number(2)?;
        let data = extensions.prefixed(2)?;
        match kind {
            // With two names the server might act on the one that was not judged.
            SERVER_NAME if named => return Err(Malformed),
            SERVER_NAME => {
                named = true;
                hello.name = parse_server_name(data)?;
            }
            ENCRYPTED_CLIENT_HELLO => hello.offers_ech = true,
            _ => {}
        }
    }
    Ok(hello)
}

fn parse_server_name(mut data: Reader) -> Result<Option<Hostname>, Malformed> {
    let mut list = data.prefixed(2)?;
    let kind = list.number(1)?;
    let name = list.prefixed(2)?.0;
    list.finish()?;
    data.finish()?;
    if kind != 0 || !name.iter().all(u8::is_ascii_graphic) {
        return Err(Malformed);
    }
    match str::from_utf8(name).map_err(|_| Malformed)?.parse() {
        Ok(Host::Name(name)) => Ok(Some(name)),
        Ok(Host::Address(_)) => Ok(None),
        Err(_) => Err(Malformed),
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..length).ok_or(Malformed)
    }

    fn number(&mut self, width: usize) -> Result<usize, Malformed> {
        let digits = self.take(width)?.iter();
        Ok(digits.fold(0, |number, &digit| number << 8 | usize::from(digit)))
    }

    fn prefixed(&mut self, width: usize) -> Result<Reader<'a>, Malformed> {
        let length = self.number(width)?;
        self.take(length).map(Reader)
    }

    fn finish(self) -> Result<(), Malformed> {
        self.0.is_empty().then_some(()).ok_or(Malformed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prefixed(width: usize, bytes: &[u8]) -> Vec<u8> {
        [&bytes.len().to_be_bytes()[8 - width..], bytes].concat()
    }

    fn server_name(names: &[&str]) -> Vec<u8> {
        let entry = |name: &&str| [vec![0], prefixed(2, name.as_bytes())].concat();
        let list: Vec<u8> = names.iter().flat_map(entry).collect();
        [vec![0, 0], prefixed(2, &prefixed(2, &list))].concat()
    }

    fn hello(extensions: &[u8], record_size: usize) -> Vec<u8> {
        let fixed = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0x13, 1, 1, 0]].concat();
        let body = [fixed, prefixed(2, extensions)].concat();
        let message = [vec![CLIENT_HELLO], prefixed(3, &body)].concat();
        let record = |fragment| [vec![HANDSHAKE_RECORD, 3, 1], prefixed(2, fragment)].concat();
        message.chunks(record_size).flat_map(record).collect()
    }

    #[test]
    fn the_name_is_found_however_the_hello_is_split() {
        for record_size in [1, 3, 50, 1000] {
            let bytes = hello(&server_name(&["A.Example.Test."]), record_size);
            for length in 0..bytes.len() {
                assert_eq!(parse(&bytes[..length]), Ok(None));
            }
            let name = parse(&bytes).unwrap().unwrap().name.unwrap();
            assert_eq!(name.as_str(), "a.example.test");
        }
    }

    #[test]
    fn ambiguous_names_are_malformed() {
        for extensions in [
            server_name(&["a.example.test", "b.example.test"]),
            server_name(&["a.example.test"]).repeat(2),
            server_name(&["b.example.test\0.a.example.test"]),
            server_name(&["\u{ff41}.example.test"]),
            server_name(&[""]),
        ] {
            assert_eq!(parse(&hello(&extensions, 1000)), Err(Malformed));
        }
    }

    #[test]
    fn an_address_is_no_name_and_ech_is_noticed() {
        let extensions = [server_name(&["192.0.2.10"]), vec![0xfe, 0x0d, 0, 1, 0]].concat();
        let expected = ClientHello {
            name: None,
            offers_ech: true,
        };
        assert_eq!(parse(&hello(&extensions, 1000)), Ok(Some(expected)));
    }
}
