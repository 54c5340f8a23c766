//! The relay and the broker between real clients in a sandbox's namespace and mocks in the world.

mod aws;
mod bulk;
mod calls;
mod changes;
mod credentials;
mod fidelity;
mod fixture;
mod git;
mod kinds;
mod limits;
mod masking;
mod nameless;
mod names;
mod other_keys;
mod pinning;
mod places;
mod real_servers;
mod requests;
mod squid;
mod udp;
mod upstream_proxy;
mod wire;
