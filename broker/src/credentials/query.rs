//! Takes parameters out of a query and adds one, leaving the rest as the guest wrote it.

use bytes::Bytes;
use http::Uri;
use http::uri::PathAndQuery;
use percent_encoding::percent_encode;
use zeroize::Zeroizing;

use crate::Secret;
use crate::gate::Reason;
use crate::mask::RESERVED;

pub(super) fn rewrite(
    uri: &mut Uri,
    removed: &[&str],
    added: Option<(&str, &Secret)>,
) -> Result<(), Reason> {
    let is_kept = |pair: &&str| !removed.iter().any(|name| is_named(pair, name));
    // Some servers also part a query at semicolons.
    let pairs = uri.query().into_iter().flat_map(|query| query.split('&'));
    let pairs = pairs.map(|pair| Vec::from_iter(pair.split(';').filter(is_kept)).join(";"));
    let mut pairs = Zeroizing::new(Vec::from_iter(pairs.filter(|pair| !pair.is_empty())));
    pairs.extend(added.map(|(name, value)| {
        let [name, value] =
            [name.as_bytes(), value.expose()].map(|text| percent_encode(text, RESERVED));
        format!("{name}={value}")
    }));
    let mark = if pairs.is_empty() { "" } else { "?" };
    let target = Zeroizing::new([uri.path(), mark, &Zeroizing::new(pairs.join("&"))].concat());
    let unfit = || Reason::Malformed("the request's URL cannot carry the credential");
    let mut parts = uri.clone().into_parts();
    let target = PathAndQuery::from_maybe_shared(Bytes::from_owner(target));
    parts.path_and_query = Some(target.map_err(|_| unfit())?);
    *uri = Uri::from_parts(parts).map_err(|_| unfit())?;
    Ok(())
}

/// As the most forgiving server reads a name: in any case, as `key[]`, or with `.` for `_`.
fn is_named(pair: &str, wanted: &str) -> bool {
    let loose = |name: &str| {
        let name = name.split(['[', '\0']).next().unwrap_or_default();
        name.trim().to_lowercase().replace([' ', '.'], "_")
    };
    let name = form_urlencoded::parse(pair.as_bytes()).next();
    name.is_some_and(|(name, _)| loose(&name) == loose(wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_the_guests_own_key_gives_way() {
        for (sent, expected) in [
            ("/a", "/a?api_key=s%2F%26"),
            (
                "/a?api_key=mine&q=1+2%20;x",
                "/a?q=1+2%20;x&api_key=s%2F%26",
            ),
            (
                "/a?API_KEY=1&api%5Fkey=2&api.key=3&api_key[]=4&api_key",
                "/a?api_key=s%2F%26",
            ),
            (
                "/a?q=1;api_key=mine&api_keys=2",
                "/a?q=1&api_keys=2&api_key=s%2F%26",
            ),
        ] {
            let mut uri: Uri = sent.parse().unwrap();
            let added = ("api_key", &Secret::of("s/&"));
            rewrite(&mut uri, &["api_key"], Some(added)).unwrap();
            assert_eq!(uri, expected);
        }
    }
}
