//! The gateway's own requests to a server, to learn which names it takes. Their methods are safe,
//! and they carry no credentials.

use http::StatusCode;
use http::header::CONTENT_LENGTH;
use pingora_http::ResponseHeader;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::rewrite::{OriginForm, localhost};
use crate::browser::Site;
use crate::dial::GuestDialer;
use crate::fields::{MAX_HEAD, text};

/// Before version 5, webpack's server sends this with status 200.
const WEBPACK_REFUSAL: &str = "Invalid Host header";
const MAX_HEADERS: usize = 128;

pub(super) struct Probe<'request> {
    pub dialer: &'request GuestDialer,
    pub site: Site<'request>,
}

/// As much of a response as tells two apart.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Answer {
    status: StatusCode,
    length: Option<usize>,
}

impl Answer {
    pub fn of(response: &ResponseHeader) -> Self {
        Self {
            status: response.status,
            length: text(&response.headers, CONTENT_LENGTH).and_then(|it| it.parse().ok()),
        }
    }

    pub fn is_refusal(self) -> bool {
        match self.status.as_u16() {
            200 => self.length == Some(WEBPACK_REFUSAL.len()),
            // A sign-in or a rate limit that spares `localhost` must not be got around.
            401 | 407 | 429 => false,
            status => status >= 400,
        }
    }
}

impl Probe<'_> {
    /// Asks for the front page under both names. A refusal of some other path is the
    /// application's own business, and must not be got around.
    pub async fn wants_localhost(&self) -> Option<bool> {
        let port = self.site.target.port;
        let (name, localhost) = (self.site.host(port), localhost(port));
        let public = self.ask("HEAD /", &name, "").await?;
        if !public.is_refusal() {
            return Some(false);
        }
        let local = self.ask("HEAD /", &localhost, "").await?;
        // An API may have no front page.
        let is_taken = !local.is_refusal()
            || (matches!(local.status.as_u16(), 404 | 405) && local.status != public.status);
        // A server that is starting refuses everything at first.
        Some(is_taken && self.ask("HEAD /", &name, "").await?.status == public.status)
    }

    /// The form of `caller`'s origin that the server treats otherwise than a stranger's, if any.
    ///
    /// Without credentials it may refuse every probe, but it gives another reason for that one.
    pub async fn accepted_origin(
        &self,
        path: &str,
        caller: u16,
        given: OriginForm,
    ) -> Option<OriginForm> {
        let host = self.site.host(self.site.target.port);
        // The method is safe by its standard, yet servers check it as they do a `POST`.
        let line = format!("PROPFIND {path}");
        let ask = async |origin: &str| {
            let headers = format!("Origin: {origin}\r\nContent-Length: 0\r\n");
            self.ask(&line, &host, &headers).await
        };
        let refused = given.of(caller, self.site);
        let answer = ask(&refused).await?;
        if ask(&stranger(&refused)).await? != answer {
            return Some(given);
        }
        for form in OriginForm::ALL {
            let origin = form.of(caller, self.site);
            if origin != refused {
                let other = ask(&origin).await?;
                if other != answer && other != ask(&stranger(&origin)).await? {
                    // Errors that differ by chance do not do so twice alike.
                    let is_steady = ask(&origin).await? == other && ask(&refused).await? == answer;
                    return is_steady.then_some(form);
                }
            }
        }
        None
    }

    async fn ask(&self, line: &str, host: &str, headers: &str) -> Option<Answer> {
        let mut socket = self.dialer.open_for_probe().await.ok()?;
        let public_host = self.site.host(self.site.target.port);
        let scheme = self.site.visitor.scheme();
        let request = format!(
            "{line} HTTP/1.1\r\nHost: {host}\r\nX-Forwarded-Host: {public_host}\r\n\
             X-Forwarded-Proto: {scheme}\r\nUser-Agent: postern-host-check\r\n{headers}\
             Connection: close\r\n\r\n"
        );
        socket.write_all(request.as_bytes()).await.ok()?;
        socket.flush().await.ok()?;
        let mut socket = socket.take(MAX_HEAD as u64);
        let mut received = Vec::with_capacity(MAX_HEAD);
        while socket.read_buf(&mut received).await.ok()? > 0 {
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut response = httparse::Response::new(&mut headers);
            if response.parse(&received).ok()?.is_complete() {
                let mut headers = response.headers.iter();
                let length = headers.find(|it| it.name.eq_ignore_ascii_case("content-length"));
                return Some(Answer {
                    status: StatusCode::from_u16(response.code?).ok()?,
                    length: length.and_then(|it| str::from_utf8(it.value).ok()?.parse().ok()),
                });
            }
        }
        None
    }
}

/// As long as `origin`, since a refusal may quote it, and of another domain.
fn stranger(origin: &str) -> String {
    let (scheme, host) = origin.split_once("://").unwrap_or_default();
    format!("{scheme}://{}", host.replace(char::is_alphabetic, "x"))
}
