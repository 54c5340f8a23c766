//! Reads a secret for a request, and tells the guest why one cannot be used.

use postern_netpolicy::Hostname;

use crate::gate::Reason;
use crate::{Broker, Secret, SecretError};

pub(crate) async fn secret_for(
    broker: &Broker,
    name: &str,
    host: &Hostname,
) -> Result<Secret, Reason> {
    let read = async { broker.read_secret(broker.secrets.get(name, host)?).await };
    read.await.map_err(|error| unavailable(name, host, error))
}

pub(super) fn has_lines(name: &str) -> Reason {
    Reason::Secret(format!(
        "secret {name} has several lines, which no header can carry; set it to the key alone"
    ))
}

pub(super) fn unavailable(name: &str, host: &Hostname, error: SecretError) -> Reason {
    Reason::Secret(match error {
        SecretError::Missing => {
            format!("secret {name} is not set; run: postern secret set {name} --host {host}")
        }
        SecretError::NotForHost => {
            format!("secret {name} was not set for {host}; set it again, adding --host {host}")
        }
        SecretError::Unavailable(fault) => format!("secret {name} {fault}"),
    })
}
