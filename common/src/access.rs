//! What the ingress needs to know of a sandbox before it lets a request in.

use std::sync::Arc;

use crate::token::Token;

#[derive(Clone)]
pub struct Access {
    /// Whether the application's ports are open without the traffic token.
    pub public: bool,
    pub traffic_token: Token,
    /// Opens the agent's ports.
    pub access_token: Token,
    pub ingress: Arc<Ingress>,
}

/// How requests are passed to the application's ports.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Ingress {
    /// Replaces `Host`; `${PORT}` stands for the port.
    pub mask_host: Option<String>,
    /// Ports that speak TLS, with any certificate.
    pub https_ports: Vec<u16>,
    /// Whether servers bound only to the guest's loopback stay out of reach.
    pub hides_loopback: bool,
    /// On a public sandbox: the ports whose pages a link has let call another, with that other.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub linked_ports: Vec<(u16, u16)>,
}
