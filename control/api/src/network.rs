//! E2B's network fields.

use axum::body::Bytes;
use axum::http::StatusCode;
use postern_protocol::{AGENT_PORT, INTERPRETER_PORT};
use postern_sandboxes::Settings;
use postern_tenants::Narrowing;

use crate::error::parse_body;
use crate::wire::{self, HeaderRule, Transform};
use crate::{Api, ApiError, Caller, PathSandbox, Reply, Route, Scope, Shared, edit};

const MAX_HTTPS_PORTS: usize = 128;

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::put("/sandboxes/{id}/network", Scope::Policy, update)
            .about("Replace E2B's egress settings; returns once they are enforced")
            .body::<wire::Network>(),
    ]
}

async fn update(
    api: Shared,
    caller: Caller,
    sandbox: PathSandbox,
    body: Bytes,
) -> Reply<StatusCode> {
    let asked: wire::Network = parse_body(&body)?;
    if asked.allow_public_traffic.is_some()
        || asked.expose_localhost_ports.is_some()
        || asked.mask_request_host.is_some()
        || asked.https_ports.is_some()
    {
        return Err(ApiError::invalid(
            "allowPublicTraffic, exposeLocalhostPorts, maskRequestHost and httpsPorts can only be set at creation",
        ));
    }
    let narrowing = api.narrowing(&caller, &sandbox.settings(), &asked, None)?;
    let replace = edit(move |settings| {
        settings.narrowing.set_lists(&narrowing);
        settings.narrowing.headers = narrowing.headers;
    });
    sandbox.narrow(replace).await?;
    Ok(StatusCode::NO_CONTENT)
}

impl Api {
    /// What the request leaves out stays as it is, but its egress fields are replaced together.
    pub(crate) fn set_network(
        &self,
        caller: &Caller,
        request: &wire::CreateSandbox,
        settings: &mut Settings,
    ) -> Reply<()> {
        let nothing = wire::Network::default();
        let asked = request.network.as_ref().unwrap_or(&nothing);
        if self.require_private && asked.allow_public_traffic == Some(true) {
            return Err(ApiError::invalid(
                "this gateway runs with --require-private, so no sandbox can be public",
            ));
        }
        settings.public = asked.allow_public_traffic.unwrap_or(settings.public);
        let ingress = &mut settings.ingress;
        ingress.hides_loopback = asked
            .expose_localhost_ports
            .map_or(ingress.hides_loopback, |exposed| !exposed);
        if let Some(mask) = &asked.mask_request_host {
            let sample = mask.replace("${PORT}", "65535");
            if sample.len() > 260
                || sample.contains('@')
                || sample.parse::<axum::http::uri::Authority>().is_err()
            {
                return Err(ApiError::invalid(
                    "maskRequestHost must be a host and perhaps a port, such as localhost:${PORT}",
                ));
            }
            ingress.mask_host = Some(mask.clone());
        }
        if let Some(ports) = &asked.https_ports {
            let is_reserved = |port: &u16| [0, AGENT_PORT, INTERPRETER_PORT].contains(port);
            if ports.len() > MAX_HTTPS_PORTS || ports.iter().any(is_reserved) {
                return Err(ApiError::invalid(format!(
                    "httpsPorts takes up to {MAX_HTTPS_PORTS} ports, other than 0, {AGENT_PORT} and {INTERPRETER_PORT}"
                )));
            }
            ingress.https_ports.clone_from(ports);
        }
        let allow_internet = request.allow_internet_access;
        let narrowing = self.narrowing(caller, settings, asked, allow_internet)?;
        if asked.allow_out.is_some()
            || asked.deny_out.is_some()
            || asked.rules.is_some()
            || narrowing.allow_internet.is_some()
        {
            settings.narrowing.set_lists(&narrowing);
            settings.narrowing.headers = narrowing.headers;
        }
        Ok(())
    }

    fn narrowing(
        &self,
        caller: &Caller,
        settings: &Settings,
        asked: &wire::Network,
        allow_internet: Option<bool>,
    ) -> Reply<Narrowing> {
        if asked.dns_servers.is_some() {
            return Err(ApiError::unsupported(
                "dnsServers",
                "every lookup goes through the gateway's filter to its --resolver",
            ));
        }
        if asked.egress_proxy.is_some() {
            return Err(ApiError::unsupported(
                "egressProxy",
                "the gateway's --upstream-proxy serves all sandboxes",
            ));
        }
        let rules = asked.rules.iter().flatten().map(|(host, rules)| {
            let headers = rules.iter().flat_map(|rule| rule.transform.headers.clone());
            (host.clone(), headers.collect())
        });
        let (headers, name_secrets) =
            self.policies
                .seal_headers(&settings.owner, &rules.collect(), &settings.narrowing)?;
        if name_secrets {
            caller.require(Scope::Secrets, "naming a secret in network.rules")?;
        }
        Ok(Narrowing {
            allow_out: asked.allow_out.clone().unwrap_or_default(),
            deny_out: asked.deny_out.clone().unwrap_or_default(),
            allow_internet: allow_internet.or(asked.allow_internet_access),
            headers,
            ..Narrowing::default()
        })
    }

    /// Header rules can hold keys, so only a caller with the scope `secrets` is shown them.
    pub(crate) fn describe_network(&self, caller: &Caller, settings: &Settings) -> wire::Network {
        let (narrowing, ingress) = (&settings.narrowing, &settings.ingress);
        let headers = self.policies.open_headers(&settings.owner, narrowing).ok();
        let headers = headers.filter(|headers| !headers.is_empty() && caller.has(Scope::Secrets));
        let as_rule = |(host, headers)| {
            let transform = Transform { headers };
            (host, vec![HeaderRule { transform }])
        };
        wire::Network {
            allow_public_traffic: Some(settings.public),
            expose_localhost_ports: Some(!ingress.hides_loopback),
            mask_request_host: ingress.mask_host.clone(),
            https_ports: Some(ingress.https_ports.clone()).filter(|ports| !ports.is_empty()),
            allow_out: Some(narrowing.allow_out.clone()).filter(|list| !list.is_empty()),
            deny_out: Some(narrowing.deny_out.clone()).filter(|list| !list.is_empty()),
            rules: headers.map(|it| it.into_iter().map(as_rule).collect()),
            ..wire::Network::default()
        }
    }
}
