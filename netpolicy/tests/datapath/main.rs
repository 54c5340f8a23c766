//! The kernel's table and the DNS filter, in real namespaces. These tests stand in for the relay.

mod dns;
mod firewall;
mod lifecycle;
mod openings;
mod sandbox;
mod tap;
