//! The front door: port URLs, tokens and wake on first request.
//!
//! One listener serves both the API and the sandboxes' ports. A request passes through these
//! modules in order, and nothing wakes a sandbox before `admission` has let it in:
//!
//! | Module | Job |
//! |---|---|
//! | `server`, `connection` | Accept clients, bound their time, shut down |
//! | `framing` | Refuse requests that two parsers could read differently |
//! | `route` | Find the sandbox and port, or else the API |
//! | `admission` | Check tokens |
//! | `hooks` | Drive pingora: take a lease, pick a connection, decide on retries |
//! | `dial`, `duplex` | Connect to the guest |
//! | `headers` | Decide what crosses in each direction |

mod admission;
mod connection;
mod dial;
mod duplex;
mod framing;
mod headers;
mod hooks;
mod link;
mod metrics;
mod rate;
mod refusal;
mod route;
mod sandboxes;
mod server;
mod signed_files;

pub use link::{Link, LinkError};
pub use route::{AGENT_PORT, INTERPRETER_PORT, port_host};
pub use sandboxes::{Access, Ingress, Lease, Sandboxes, Token, WakeError};
pub use server::{FrontDoor, FrontDoorConfig, Timeouts};
