//! A sandbox's bearer secrets, and the tokens that are derived from them for API keys.

use std::iter::once;
use std::sync::Arc;
use std::time::SystemTime;

use ring::digest::{SHA256, digest};
use ring::hmac;
use subtle::ConstantTimeEq;

use crate::names::random_bytes;

const MAX_DERIVED: usize = 256;

/// A bearer secret. Deliberately lacks `Debug`, `Display` and `PartialEq`.
#[derive(Clone)]
pub struct Token {
    value: Arc<str>,
    /// Tells derived tokens apart without revealing them; `None` for a sandbox's own.
    label: Option<u32>,
    /// Whom it was derived for.
    holder: Option<Arc<str>>,
    /// Each with its end.
    derived: Arc<[(Token, Option<SystemTime>)]>,
}

impl Token {
    pub fn new(value: String) -> Self {
        Self {
            value: value.into(),
            label: None,
            holder: None,
            derived: Arc::default(),
        }
    }

    pub fn random() -> Token {
        Token::new(hex::encode(random_bytes::<32>()))
    }

    /// A token for `holder` alone, which works only while [`Self::derived_for`] names it.
    pub fn derive(&self, holder: &str) -> Token {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.value.as_bytes());
        // Tokens that callers hold were derived with this text, so it cannot change.
        let tag = hmac::sign(&key, format!("postern loan\n{holder}").as_bytes());
        let value = hex::encode(tag);
        let hash = digest(&SHA256, value.as_bytes());
        let label = hash.as_ref().first_chunk().copied().map(u32::from_be_bytes);
        Token {
            label,
            holder: Some(holder.into()),
            ..Token::new(value)
        }
    }

    /// The same token, which also accepts what is derived for the first 256 of these holders,
    /// each until its end, and for no others.
    pub fn derived_for<'name>(
        &self,
        holders: impl IntoIterator<Item = (&'name str, Option<SystemTime>)>,
    ) -> Token {
        let holders = holders.into_iter().take(MAX_DERIVED);
        Token {
            derived: holders
                .map(|(name, end)| (self.derive(name), end))
                .collect(),
            ..self.clone()
        }
    }

    /// Compares in constant time, with derived tokens too. An empty token matches nothing.
    pub fn matches(&self, offered: &[u8]) -> bool {
        self.matching(offered).is_some()
    }

    pub fn expose(&self) -> &str {
        &self.value
    }

    pub fn matching(&self, offered: &[u8]) -> Option<&Token> {
        self.accepted()
            .find(|token| token.value.as_bytes().ct_eq(offered).into())
    }

    /// Itself, and the derived tokens that have not ended.
    pub fn accepted(&self) -> impl Iterator<Item = &Token> {
        let derived = self.derived.iter();
        let live = derived.filter(|(_, end)| end.is_none_or(|end| SystemTime::now() < end));
        let all = once(self).chain(live.map(|(token, _)| token));
        all.filter(|_| !self.value.is_empty())
    }

    pub fn label(&self) -> u32 {
        self.label.unwrap_or(0)
    }

    pub fn holder(&self) -> Option<&str> {
        self.holder.as_deref()
    }

    pub fn is_derived(&self) -> bool {
        self.label.is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::Token;

    #[test]
    fn a_token_matches_only_itself() {
        let token = Token::new("secret".into());
        assert!(token.matches(b"secret"));
        for other in ["", "secre", "secrets", "Secret"] {
            assert!(!token.matches(other.as_bytes()), "{other}");
        }
        assert!(!Token::new(String::new()).matches(b""));
    }

    #[test]
    fn only_current_derived_tokens_are_accepted() {
        let token = Token::new("secret".into()).derived_for([("former", None)]);
        let token = token.derived_for([("current", None), ("ended", Some(UNIX_EPOCH))]);
        let accepts = |holder| token.matches(token.derive(holder).expose().as_bytes());
        assert_eq!(
            ["current", "former", "ended"].map(accepts),
            [true, false, false]
        );
        assert_eq!(token.expose(), "secret");
    }
}
