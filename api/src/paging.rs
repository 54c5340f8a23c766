//! E2B's pages. A token names the last item sent, so a list that changes meanwhile repeats and
//! skips nothing.

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ApiError, Reply};

pub(crate) const USUAL_LIMIT: usize = 100;
const NEXT_TOKEN: &str = "x-next-token";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Page {
    pub limit: Option<usize>,
    /// From the header `X-Next-Token` of the page before.
    pub next_token: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(crate) enum Order {
    Asc,
    #[default]
    Desc,
}

/// Sorts by time.
pub(crate) fn dated(time: DateTime<Utc>, id: &str) -> String {
    format!("{:020} {id}", time.timestamp_millis())
}

impl Page {
    /// Without a limit, the page is all that is left.
    pub fn of<T, R: Serialize>(
        self,
        items: Vec<T>,
        order: Order,
        key: impl Fn(&T) -> String,
        describe: impl Fn(T) -> R,
    ) -> Reply<Response> {
        let decode = |token: String| String::from_utf8(URL_SAFE_NO_PAD.decode(token).ok()?).ok();
        let foreign = || ApiError::invalid("nextToken must be the X-Next-Token of an earlier page");
        let after = self
            .next_token
            .filter(|token| !token.is_empty())
            .map(|token| decode(token).ok_or_else(foreign))
            .transpose()?;
        let compare = |a: &String, b: &String| {
            if order == Order::Asc {
                a.cmp(b)
            } else {
                b.cmp(a)
            }
        };
        let mut keyed = Vec::from_iter(items.into_iter().map(|item| (key(&item), item)));
        keyed.retain(|(key, _)| {
            after
                .as_ref()
                .is_none_or(|after| compare(key, after).is_gt())
        });
        keyed.sort_by(|(a, _), (b, _)| compare(a, b));
        let next = match self.limit {
            Some(0) => return Err(ApiError::invalid("limit must be at least 1")),
            Some(limit) if limit < keyed.len() => {
                keyed.truncate(limit);
                keyed
                    .last()
                    .map(|(key, _)| [(NEXT_TOKEN, URL_SAFE_NO_PAD.encode(key))])
            }
            _ => None,
        };
        Ok((
            next,
            Json(Vec::from_iter(
                keyed.into_iter().map(|(_, item)| describe(item)),
            )),
        )
            .into_response())
    }
}
