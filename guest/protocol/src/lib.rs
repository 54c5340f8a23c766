//! What a guest's agent is asked and answers, and the one client that asks.
//!
//! Saved guests keep the agent that they booted with, so a field is never renamed or removed.

#[cfg(feature = "client")]
pub mod client;
pub mod connect;
pub mod files;
pub mod machine;
pub mod process;
pub mod volumes;

pub const AGENT_PORT: u16 = 49983;
/// In place of a port, for a tunnel that ends in the agent's own SSH server.
pub const SSH_TUNNEL: &str = "ssh";
/// Where the code interpreter listens. Like the agent, it runs whatever it is sent.
pub const INTERPRETER_PORT: u16 = 49999;
