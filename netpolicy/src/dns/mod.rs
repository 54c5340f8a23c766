//! The DNS filter, and the resolver behind it and the relay.

mod answers;
mod datagrams;
pub(crate) mod filter;
mod recent;
mod resolver;
mod server;
pub(crate) mod wire;

pub(crate) use self::filter::Filter;
pub use self::resolver::{ResolveError, Resolver};
pub(crate) use self::server::serve;
