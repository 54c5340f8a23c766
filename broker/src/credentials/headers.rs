//! The headers of a header rule, with their secrets filled in.

use http::{HeaderMap, HeaderName, HeaderValue};
use postern_netpolicy::{HeaderRule, Hostname, Piece};
use zeroize::Zeroizing;

use super::fields::{remove_lookalikes, sensitive};
use super::lookup::{has_lines, unavailable};
use super::mint;
use crate::gate::Reason;
use crate::http::head::has_override;
use crate::mask::Needles;
use crate::sandbox::Sandbox;

/// A header without a value is only removed.
pub(super) struct Filled(Vec<(HeaderName, Option<HeaderValue>)>);

pub(super) async fn fill(
    sandbox: &Sandbox,
    rule: &HeaderRule,
    host: &Hostname,
    sent: &HeaderMap,
    needles: &mut Needles,
) -> Result<Filled, Reason> {
    let broker = &sandbox.broker;
    let unfit = || Reason::Malformed("a header rule's value fits no header");
    let mut filled = Vec::new();
    for template in &rule.0 {
        let name: HeaderName = template.name.parse().map_err(|_| unfit())?;
        let is_wanted = (template.only_replacing.as_ref())
            .is_none_or(|expected| sent.get_all(&name).iter().eq([expected]));
        let mut parts = Vec::new();
        let mut before = "";
        for piece in &template.pieces {
            parts.push(Zeroizing::new(match piece {
                Piece::Text(text) => {
                    before = text;
                    text.clone().into_bytes()
                }
                Piece::Identity(audience) => {
                    let token = mint::header_token(sandbox, audience).await?;
                    token.mask_predecessor(needles);
                    needles.add(token.value.expose());
                    token.value.expose().to_vec()
                }
                Piece::Secret(secret) => {
                    let read = async {
                        let stored = broker.secrets.get_for_header(secret, host)?;
                        broker.read_secret(stored).await
                    };
                    match read.await {
                        // Masked even if it is not sent: the origin may know it from another request.
                        Ok(value) => {
                            if value.expose().contains(&b'\n') {
                                return Err(has_lines(secret));
                            }
                            needles.add_in_header(&template.name, before, &value);
                            value.expose().to_vec()
                        }
                        Err(_) if !is_wanted => continue,
                        Err(error) => return Err(unavailable(secret, host, error)),
                    }
                }
            }));
        }
        let value = || {
            sensitive(&Vec::from_iter(parts.iter().map(|part| part.as_slice()))).ok_or_else(unfit)
        };
        filled.push((name, is_wanted.then(value).transpose()?));
    }
    Ok(Filled(filled))
}

impl Filled {
    pub fn names(&self) -> impl Iterator<Item = HeaderName> {
        self.0.iter().map(|(name, _)| name.clone())
    }

    pub fn overrides_request(&self) -> bool {
        let mut headers = HeaderMap::new();
        self.apply(&mut headers);
        has_override(&headers)
    }

    pub fn apply(&self, headers: &mut HeaderMap) {
        for (name, value) in &self.0 {
            remove_lookalikes(headers, name.as_str());
            headers.extend(value.clone().map(|value| (name.clone(), value)));
        }
    }
}
