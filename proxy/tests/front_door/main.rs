//! The front door on loopback, between real HTTP clients and servers that stand in for guests.

mod access;
mod fake;
mod framing;
mod routing;
mod serving;
mod streaming;
mod support;
mod waking;
mod websockets;
