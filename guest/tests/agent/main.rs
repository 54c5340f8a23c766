//! The agent over real sockets and processes, on the host's loopback. Needs root.

mod client;
mod commands;
mod fixture;
mod init;
mod input;
mod protocol;
mod streams;
