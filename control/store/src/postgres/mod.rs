//! Connecting to PostgreSQL: verified, with deadlines, and also through PgBouncer.

mod connection;
mod driver;
mod receipts;

use std::net::IpAddr;
use std::time::Duration;

use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::{AnyConnection, AnyPool, ConnectOptions, Connection};
use sqlx_core::Url;

use crate::{Result, StoreError};
pub(crate) use driver::install_drivers;
pub(crate) use receipts::{Receipt, Slots};

const MAX_CONNECTIONS: u32 = 8;
/// How long a query waits for a server that is restarting.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) async fn probe(url: &str) -> Result<()> {
    let options: AnyConnectOptions = url.parse().map_err(StoreError::Unreachable)?;
    match AnyConnection::connect_with(&options).await {
        Ok(connection) => Ok(connection.close().await?),
        Err(error) if is_about_tls(&error) && is_verified_by_default(&options.database_url) => {
            Err(StoreError::Unverified(error))
        }
        Err(error) => Err(StoreError::Unreachable(error)),
    }
}

pub(crate) async fn connect(url: &str) -> Result<AnyPool> {
    // A pool would try again and again, and then report only that time ran out.
    probe(url).await?;
    let options = AnyPoolOptions::new()
        .max_connections(MAX_CONNECTIONS)
        .acquire_timeout(CONNECT_TIMEOUT);
    Ok(options.connect_lazy(url)?)
}

pub(crate) fn options(url: &Url) -> sqlx::Result<PgConnectOptions> {
    // PgBouncer refuses it, and no column is a float.
    let options = PgConnectOptions::from_url(url)?.extra_float_digits(None);
    if is_verified_by_default(url) {
        return Ok(options.ssl_mode(PgSslMode::VerifyFull));
    }
    Ok(options)
}

/// The host and port that are dialled; `None` for a Unix socket.
pub(crate) fn endpoint(url: &Url) -> Option<(String, u16)> {
    let options = PgConnectOptions::from_url(url).ok()?;
    if options.get_socket().is_some() {
        return None;
    }
    let address = parameter(url, &["hostaddr"], "PGHOSTADDR").filter(|it| !it.is_empty());
    let host = address.unwrap_or_else(|| options.get_host().trim_matches(['[', ']']).into());
    (!host.starts_with('/')).then(|| (host, options.get_port()))
}

fn is_verified_by_default(url: &Url) -> bool {
    let is_loopback = |host: &str| {
        let address = host.parse::<IpAddr>();
        host == "localhost" || address.is_ok_and(|it| it.to_canonical().is_loopback())
    };
    let mode = parameter(url, &["sslmode", "ssl-mode"], "PGSSLMODE");
    // sqlx ignores a misspelt variable, which must not turn the check off.
    let is_chosen = mode.is_some_and(|mode| mode.parse::<PgSslMode>().is_ok());
    !is_chosen && endpoint(url).is_some_and(|(host, _)| !is_loopback(&host))
}

fn parameter(url: &Url, keys: &[&str], variable: &str) -> Option<String> {
    let given = url.query_pairs().filter(|(key, _)| keys.contains(&&**key));
    let given = given.last().map(|(_, value)| value.into_owned());
    given.or_else(|| std::env::var(variable).ok())
}

fn is_about_tls(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Tls(_) => true,
        // As rustls reports a certificate that it refuses.
        sqlx::Error::Io(error) => error.kind() == std::io::ErrorKind::InvalidData,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_local_server_or_a_chosen_mode_goes_unverified() {
        for (rest, is_verified) in [
            ("db.example.test/db", true),
            ("192.0.2.5/db", true),
            ("[2001:db8::5]/db", true),
            ("localhost/db?host=db.example.test", true),
            ("localhost/db?hostaddr=192.0.2.5", true),
            ("localhost/db", false),
            ("127.0.0.2:6432/db", false),
            ("[::1]/db", false),
            ("db.example.test/db?host=/run/postgresql", false),
            ("db.example.test/db?sslmode=require", false),
        ] {
            let url = format!("postgres://me@{rest}").parse().unwrap();
            let mode = options(&url).unwrap().get_ssl_mode();
            assert_eq!(matches!(mode, PgSslMode::VerifyFull), is_verified, "{rest}");
        }
    }
}
