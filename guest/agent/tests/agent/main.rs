//! The agent over real sockets and processes, on the host's loopback. Needs root.

mod client;
mod commands;
mod downloads;
mod entries;
mod fixture;
mod init;
mod input;
mod jobs;
mod machine;
mod protocol;
mod streams;
mod uploads;
mod watches;
