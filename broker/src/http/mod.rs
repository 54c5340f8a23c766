//! HTTP that the relay reads: all plain HTTP, and HTTPS to intercepted hosts.

mod answers;
mod body;
mod exchange;
pub(crate) mod framing;
pub(crate) mod git;
pub(crate) mod head;
mod intercept;
mod pool;
mod session;
pub(crate) mod source;
mod terms;

pub(crate) use answers::serve_info;
pub(crate) use intercept::intercept;
pub(crate) use session::serve_plain;

/// The most that the head of a guest's request may take.
const MAX_HEAD: usize = 64 * 1024;
const MAX_HEADERS: usize = 200;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Version {
    Http1,
    Http2,
}
