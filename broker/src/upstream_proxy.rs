//! A corporate HTTP proxy that outbound TCP goes through.

use std::net::SocketAddr;
use std::str::FromStr;
use std::{fmt, io};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::uri::Authority;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use zeroize::Zeroizing;

use crate::socket::Socket;

const MAX_REPLY: usize = 16 * 1024;

/// Parsed from `http://[user:password@]host[:port]`. Printing it leaves the credentials out.
#[derive(Clone)]
pub struct UpstreamProxy {
    host_and_port: String,
    basic_credentials: Option<Zeroizing<String>>,
}

/// Does not repeat the input, which may hold a password.
#[derive(Debug, thiserror::Error)]
#[error(
    "the upstream proxy must be written as http://[USER:PASSWORD@]HOST[:PORT], \
     with special characters in the password percent-encoded"
)]
pub struct InvalidProxy;

impl FromStr for UpstreamProxy {
    type Err = InvalidProxy;

    fn from_str(url: &str) -> Result<UpstreamProxy, InvalidProxy> {
        let rest = url.strip_prefix("http://").ok_or(InvalidProxy)?;
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        let (user, address) = match rest.rsplit_once('@') {
            Some((user, address)) => (Some(user), address),
            None => (None, rest),
        };
        let authority: Authority = address.parse().map_err(|_| InvalidProxy)?;
        let port = match authority.port_u16() {
            _ if authority.host().is_empty() => return Err(InvalidProxy),
            Some(port) => port,
            None if authority.host() == address => 80,
            None => return Err(InvalidProxy),
        };
        let basic_credentials = user.map(|user| {
            let mut pair = Zeroizing::new(percent_decode_str(user).collect::<Vec<u8>>());
            if !user.contains(':') {
                pair.push(b':');
            }
            Zeroizing::new(STANDARD.encode(&*pair))
        });
        Ok(UpstreamProxy {
            host_and_port: format!("{}:{port}", authority.host()),
            basic_credentials,
        })
    }
}

impl fmt::Display for UpstreamProxy {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "http://{}", self.host_and_port)
    }
}

impl fmt::Debug for UpstreamProxy {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl UpstreamProxy {
    /// Asks for an address, never a name: the proxy's own lookup could lead somewhere that the
    /// policy has not judged.
    pub(crate) async fn connect(&self, address: SocketAddr) -> io::Result<Socket> {
        // The guest reads this error, so it does not say where the proxy is.
        self.tunnel(address)
            .await
            .map_err(|error| io::Error::new(error.kind(), format!("upstream proxy: {error}")))
    }

    async fn tunnel(&self, address: SocketAddr) -> io::Result<Socket> {
        let mut socket = Socket::new(TcpStream::connect(&self.host_and_port).await?);
        let start = format!("CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n");
        let request = Zeroizing::new(match &self.basic_credentials {
            Some(basic) => [&start, "Proxy-Authorization: Basic ", basic, "\r\n\r\n"].concat(),
            None => start + "\r\n",
        });
        socket.write_all(request.as_bytes()).await?;

        let mut reply = Vec::with_capacity(1024);
        while reply.len() < MAX_REPLY && socket.read_buf(&mut reply).await? > 0 {
            let mut headers = [httparse::EMPTY_HEADER; 64];
            let mut response = httparse::Response::new(&mut headers);
            let parsed = response.parse(&reply).map_err(io::Error::other)?;
            let httparse::Status::Complete(length) = parsed else {
                continue;
            };
            let status = response.code.unwrap_or_default();
            if !(200..300).contains(&status) {
                return Err(io::Error::other(format!("CONNECT was answered {status}")));
            }
            // A server that speaks first may already have done so.
            socket.unread(reply.split_off(length));
            return Ok(socket);
        }
        Err(io::Error::other("no complete answer to CONNECT"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_decoded_and_never_printed() {
        let proxy: UpstreamProxy = "http://me:p%40ss@proxy.example.test:3128/".parse().unwrap();
        assert_eq!(format!("{proxy:?}"), "http://proxy.example.test:3128");
        assert_eq!(
            *proxy.basic_credentials.unwrap(),
            STANDARD.encode("me:p@ss")
        );
    }

    #[test]
    fn other_forms_are_refused() {
        for url in [
            "proxy.example.test:3128",
            "socks5://proxy.example.test",
            "http://",
            "http://:3128",
            "http://proxy.example.test:99999",
            "http://proxy.example.test/path",
        ] {
            assert!(url.parse::<UpstreamProxy>().is_err(), "{url}");
        }
    }
}
