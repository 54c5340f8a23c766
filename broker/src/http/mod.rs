//! HTTP that the relay reads: all plain HTTP, and HTTPS to intercepted hosts.

mod answers;
mod body;
pub(crate) mod calls;
mod content;
mod exchange;
pub(crate) mod framing;
pub(crate) mod git;
pub(crate) mod graphql;
pub(crate) mod head;
mod info;
mod intercept;
pub(crate) mod mcp;
mod metadata;
mod pool;
mod prepare;
mod refusing;
mod server;
mod session;
pub(crate) mod source;

pub use content::Content;
pub(crate) use info::serve_info;
pub(crate) use intercept::{intercept, refuse_inside_tls};
pub(crate) use server::serve_plain;

/// The most that the head of a guest's request may take.
const MAX_HEAD: usize = 64 * 1024;
const MAX_HEADERS: usize = 200;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Version {
    Http1,
    Http2,
}

impl Version {
    fn negotiated(alpn: Option<&[u8]>) -> Version {
        match alpn {
            Some(crate::tls::ALPN_HTTP2) => Version::Http2,
            _ => Version::Http1,
        }
    }
}
