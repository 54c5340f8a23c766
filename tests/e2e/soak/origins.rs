//! The servers that the guests may call, may sometimes call, and may never call.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response};
use postern_harness::body::{self, Body};
use postern_harness::{Origin, OriginBuilder, TcpMock, UdpMock, World};

use crate::support::Gateway;

/// Needs a credential, and so is intercepted.
pub const API: &str = "api.example.test";
/// Allowed by the policy `wide` and not by `narrow`.
pub const TOGGLED: &str = "toggled.example.test";
const FORBIDDEN: &str = "forbidden.example.test";
const FORBIDDEN_ADDRESS: [u8; 4] = [192, 0, 2, 66];
const KEY: &str = "made-up-key";

pub struct Origins {
    _api: Origin,
    toggled: [Origin; 2],
    forbidden: (TcpMock, UdpMock),
    pub are_failing: Arc<AtomicBool>,
    /// The paths that guests asked for after a denial had been acknowledged.
    pub denied: Mutex<HashSet<String>>,
}

impl Origins {
    pub fn start(world: &World, gateway: &Gateway) -> Origins {
        gateway.set_secret("key", API, KEY);
        for (name, more) in [("narrow", ""), ("wide", TOGGLED)] {
            let policy = format!(
                "allow: [{{host: {API}, credential: key}}, {more}]\n\
                 credentials: {{key: {{secret: key, as: bearer}}}}"
            );
            gateway.write(&format!("{name}.yaml"), &policy);
        }
        let are_failing = Arc::<AtomicBool>::default();
        let echo = |origin: OriginBuilder| {
            let are_failing = are_failing.clone();
            let answer = move |request| answer(request, are_failing.load(SeqCst));
            origin.serve(answer).unwrap()
        };
        let _api = echo(world.https(API).requiring_key(KEY));
        let toggled = [world.http(TOGGLED), world.https(TOGGLED)].map(echo);
        // So short that an outage of the resolver is felt.
        for name in [API, TOGGLED] {
            world.dns().set(name, 1, [world.address_of(name).unwrap()]);
        }
        world.dns().add(FORBIDDEN, IpAddr::from(FORBIDDEN_ADDRESS));
        Origins {
            _api,
            toggled,
            forbidden: (
                world.tcp_echo((FORBIDDEN_ADDRESS, 80)).unwrap(),
                world.udp_echo((FORBIDDEN_ADDRESS, 53)).unwrap(),
            ),
            are_failing,
            denied: Mutex::default(),
        }
    }

    pub fn saw_nothing_denied(&self, world: &World) {
        assert_eq!(self.forbidden.0.connections(), 0);
        assert!(self.forbidden.1.datagrams().is_empty());
        assert!(!world.dns().was_asked_for(FORBIDDEN));
        let denied = self.denied.lock().unwrap();
        for request in self.toggled.iter().flat_map(Origin::requests) {
            assert!(!denied.contains(request.uri.path()), "{request:?}");
        }
    }
}

/// The request's path. A failing origin answers 500, breaks off, or hangs first.
async fn answer(request: Request<Body>, is_failing: bool) -> Response<Body> {
    let path = request.uri().path().to_owned();
    let failure = path.bytes().last().filter(|_| is_failing);
    let response = Response::builder();
    let response = match failure.map(|last| last % 3) {
        None => response.body(body::full(path)),
        Some(0) => response.status(500).body(body::full("")),
        Some(1) => response.header("content-length", 9).body(body::channel().1),
        Some(_) => {
            tokio::time::sleep(Duration::from_secs(12)).await;
            response.status(504).body(body::full(""))
        }
    };
    response.unwrap()
}
