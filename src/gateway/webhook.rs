//! Tells `--approval-webhook` of each new request, signed as Standard Webhooks has it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::Utc;
use http::header::CONTENT_TYPE;
use postern_api::{Api, wire};
use postern_certificates::https_client;
use postern_common::names::SandboxId;
use reqwest::Url;
use reqwest::redirect::Policy;
use ring::hmac;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::sync::broadcast::{Receiver, error::RecvError};
use zeroize::Zeroizing;

use super::config::Config;
use crate::home::{self, Home};

pub const BACKLOG: usize = 4096;
const AT_ONCE: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(10);
/// Before each try, in seconds.
const PAUSES: [u64; 6] = [0, 1, 5, 30, 120, 600];

struct Webhook {
    api: Arc<Api>,
    url: Url,
    client: reqwest::Client,
    key: hmac::Key,
    turns: Semaphore,
}

/// No error quotes it, since such a URL is often a secret.
pub fn parse_url(text: &str) -> Result<Url> {
    match text.parse::<Url>() {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => bail!("--approval-webhook takes a URL that starts with https:// or http://"),
    }
}

pub async fn start(
    config: &Config,
    home: &Home,
    api: &Arc<Api>,
    mut announced: Receiver<(SandboxId, String)>,
) -> Result<()> {
    let Some(url) = config.approval_webhook.clone() else {
        return Ok(());
    };
    let secret = api.store.shared_secret("webhook key").await?;
    home.write(
        home::WEBHOOK_KEY,
        &Zeroizing::new(format!("whsec_{}", BASE64_STANDARD.encode(&secret))),
    )?;
    let client = https_client(&config.upstream_ca)?
        .redirect(Policy::none())
        .timeout(TIMEOUT);
    let webhook = Arc::new(Webhook {
        api: api.clone(),
        url,
        client: client.build().context("cannot set up --approval-webhook")?,
        key: hmac::Key::new(hmac::HMAC_SHA256, &secret),
        turns: Semaphore::new(AT_ONCE),
    });
    tokio::spawn(async move {
        loop {
            match announced.recv().await {
                Ok((sandbox, request)) => {
                    drop(tokio::spawn(webhook.clone().deliver(sandbox, request)))
                }
                Err(RecvError::Lagged(missed)) => {
                    tracing::warn!("the webhook misses {missed} requests")
                }
                Err(RecvError::Closed) => return,
            }
        }
    });
    Ok(())
}

impl Webhook {
    /// Tries on while the request is unanswered.
    async fn deliver(self: Arc<Self>, sandbox: SandboxId, id: String) {
        for pause in PAUSES {
            tokio::time::sleep(Duration::from_secs(pause)).await;
            let _turn = self.turns.acquire().await;
            let Some(body) = self.body(&sandbox, &id) else {
                return;
            };
            match self.post(&id, body).await {
                Ok(()) => return,
                Err(error) => tracing::warn!("cannot tell the webhook of request {id}: {error:#}"),
            }
        }
    }

    fn body(&self, sandbox: &SandboxId, id: &str) -> Option<String> {
        let sandbox = self.api.sandboxes.by_id(sandbox)?;
        let approvals = sandbox.approvals();
        let request = approvals.unanswered().find(|it| it.id == id)?;
        let data = wire::ApprovalRequest::of(&sandbox, request, true);
        Some(
            json!({"type": "request.created", "timestamp": data.asked_at, "data": data})
                .to_string(),
        )
    }

    async fn post(&self, id: &str, body: String) -> Result<()> {
        let time = Utc::now().timestamp();
        let signature = hmac::sign(&self.key, format!("{id}.{time}.{body}").as_bytes());
        let request = self
            .client
            .post(self.url.clone())
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", time)
            .header(
                "webhook-signature",
                format!("v1,{}", BASE64_STANDARD.encode(signature)),
            );
        let status = request
            .body(body)
            .send()
            .await
            .map_err(reqwest::Error::without_url)?
            .status();
        if !status.is_success() {
            bail!("it answered {status}");
        }
        Ok(())
    }
}
