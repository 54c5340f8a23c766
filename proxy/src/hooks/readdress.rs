//! Giving an application the `Host` and `Origin` that it takes, and repeating what it refused.

use http::header::HOST;
use pingora_core::{Error, ErrorType, Result};
use pingora_http::{RequestHeader, ResponseHeader};

use super::Hooks;
use crate::exchange::Exchange;
use crate::host_check::{self, OriginForm};
use crate::refusal::Refusal;
use crate::retry::WRONG_HOST;

impl Hooks {
    /// Notes in `exchange` what the application gets in place of the client's headers.
    pub(super) fn readdress(
        &self,
        request: &mut RequestHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        let (Some(site), Some(ingress)) = (self.screen.site(exchange), exchange.ingress()) else {
            return Ok(());
        };
        let (target, checks) = (site.target, &self.host_checks);
        let (host, form) = match &ingress.mask_host {
            Some(mask) => {
                let host = mask.replace("${PORT}", &target.port.to_string());
                (Some(host), OriginForm::Public)
            }
            None if checks.wants_localhost(target) => {
                let host = host_check::localhost(target.port);
                (Some(host), OriginForm::Localhost)
            }
            None if exchange.given_origin != OriginForm::Public => (None, exchange.given_origin),
            None => {
                let caller = host_check::own_origin(request, site);
                let form = caller.map(|port| checks.origin_form(target, port));
                (None, form.unwrap_or_default())
            }
        };
        if let Some(host) = &host {
            request.insert_header(HOST, host)?;
        }
        if form != OriginForm::Public {
            host_check::set_origin(request, form, site)?;
        }
        (exchange.given_host, exchange.given_origin) = (host, form);
        Ok(())
    }

    /// Fails a request that the application refused for its names, so that it is sent again with
    /// others. The gateway does that if it `can_repeat` it, and otherwise the browser.
    pub async fn repeat_if_misaddressed(
        &self,
        request: &RequestHeader,
        response: &ResponseHeader,
        can_repeat: bool,
        exchange: &mut Exchange,
    ) -> Result<()> {
        let (Some(site), Some(dialer)) = (self.screen.site(exchange), &exchange.dialer) else {
            return Ok(());
        };
        let is_for_app = exchange.ingress().is_some() && !site.target.on_api_host;
        if exchange.given_host.is_some() || !is_for_app || dialer.speaks_http2 {
            return Ok(());
        }
        let (checks, given) = (&self.host_checks, exchange.given_origin);
        let caller = host_check::own_origin(request, site);
        let wants_localhost = checks.examine_host(dialer, site).await;
        let repeat = Err(Error::new_up(WRONG_HOST));
        if wants_localhost && can_repeat {
            exchange.given_origin = OriginForm::Public;
            return repeat;
        }
        // After any other status, the application may have carried the request out.
        let Some(caller) = caller.filter(|_| host_check::is_usual_refusal(response)) else {
            return Ok(());
        };
        if can_repeat {
            // Trying is the only probe for a WebSocket, and does no harm to any safe request.
            exchange.given_origin = OriginForm::Localhost;
            return if given == OriginForm::Localhost {
                Ok(())
            } else {
                repeat
            };
        }
        let path = request.uri.path();
        if !wants_localhost
            && !checks
                .examine_origin(dialer, site, path, caller, given)
                .await
        {
            return Ok(());
        }
        exchange.refusal = Some(Refusal::Misaddressed);
        Err(Error::new_up(ErrorType::Custom(
            "the browser is to repeat it",
        )))
    }
}
