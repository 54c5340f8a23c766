//! Giving a server the names that it expects, and its client the true ones again.

use http::header::{ACCESS_CONTROL_ALLOW_ORIGIN, LOCATION, ORIGIN};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};

use crate::browser::Site;
use crate::fields::text;

/// How the origin of one of the sandbox's own pages is written for a server.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum OriginForm {
    #[default]
    Public,
    /// With `http:`, for a server that does not know that the gateway has ended TLS.
    Plain,
    Localhost,
}

impl OriginForm {
    pub(super) const ALL: [Self; 3] = [Self::Public, Self::Plain, Self::Localhost];

    pub(super) fn of(self, port: u16, site: Site<'_>) -> String {
        match self {
            Self::Public => site.origin(port),
            Self::Plain => format!("http://{}", site.host(port)),
            Self::Localhost => format!("http://{}", localhost(port)),
        }
    }
}

pub(crate) fn localhost(port: u16) -> String {
    format!("localhost:{port}")
}

/// The port of the sandbox's own page that sent a request, if `Origin` names one.
pub(crate) fn own_origin(request: &RequestHeader, site: Site<'_>) -> Option<u16> {
    site.port_at(text(&request.headers, ORIGIN)?)
}

/// A stranger's `Origin` stays, to be refused.
pub(crate) fn set_origin(
    request: &mut RequestHeader,
    form: OriginForm,
    site: Site<'_>,
) -> Result<()> {
    match own_origin(request, site) {
        Some(port) => request.insert_header(ORIGIN, form.of(port, site)),
        None => Ok(()),
    }
}

/// Turns a grant to the origin that the server was shown into one to the page that asked.
pub(crate) fn restore_allowed_origin(
    response: &mut ResponseHeader,
    request: &RequestHeader,
    form: OriginForm,
    site: Site<'_>,
) -> Result<()> {
    let granted = text(&response.headers, ACCESS_CONTROL_ALLOW_ORIGIN);
    match own_origin(request, site).filter(|port| granted == Some(&form.of(*port, site))) {
        Some(port) => response.insert_header(ACCESS_CONTROL_ALLOW_ORIGIN, site.origin(port)),
        None => Ok(()),
    }
}

/// Points a redirect to `given_host` back at the port URL.
pub(crate) fn restore_location(
    response: &mut ResponseHeader,
    given_host: &str,
    site: Site<'_>,
) -> Result<()> {
    let path = text(&response.headers, LOCATION).and_then(|location| {
        let rest = location.strip_prefix("http://");
        let path = rest
            .or(location.strip_prefix("https://"))?
            .strip_prefix(given_host)?;
        (path.is_empty() || path.starts_with(['/', '?', '#'])).then_some(path)
    });
    match path.map(|path| site.origin(site.target.port) + path) {
        Some(location) => response.insert_header(LOCATION, location),
        None => Ok(()),
    }
}
