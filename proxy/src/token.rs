//! A sandbox's bearer secrets, and the stand-ins that it lends to API keys.

use std::iter::once;
use std::sync::Arc;
use std::time::SystemTime;

use ring::digest::{SHA256, digest};
use ring::hmac;
use subtle::ConstantTimeEq;

const MAX_LOANS: usize = 256;

/// A bearer secret. Deliberately lacks `Debug`, `Display` and `PartialEq`.
#[derive(Clone)]
pub struct Token {
    value: Arc<str>,
    /// Tells lent tokens apart without revealing them; `None` for a sandbox's own.
    label: Option<u32>,
    /// Each with its end.
    loans: Arc<[(Token, Option<SystemTime>)]>,
}

impl Token {
    pub fn new(value: String) -> Self {
        Self {
            value: value.into(),
            label: None,
            loans: Arc::default(),
        }
    }

    /// A token for `borrower` alone, which works only while [`lent_to`](Self::lent_to) names it.
    pub fn lend(&self, borrower: &str) -> Token {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.value.as_bytes());
        let tag = hmac::sign(&key, format!("postern loan\n{borrower}").as_bytes());
        let value = hex::encode(tag);
        let hash = digest(&SHA256, value.as_bytes());
        let label = hash.as_ref().first_chunk().copied().map(u32::from_be_bytes);
        Token {
            label,
            ..Token::new(value)
        }
    }

    /// The same token, which also accepts what it lends to the first 256 of these borrowers,
    /// each until its end, and to no others.
    pub fn lent_to<'name>(
        &self,
        borrowers: impl IntoIterator<Item = (&'name str, Option<SystemTime>)>,
    ) -> Token {
        let borrowers = borrowers.into_iter().take(MAX_LOANS);
        Token {
            loans: borrowers
                .map(|(name, end)| (self.lend(name), end))
                .collect(),
            ..self.clone()
        }
    }

    /// Compares in constant time, with lent tokens too. An empty token matches nothing.
    pub fn matches(&self, offered: &[u8]) -> bool {
        self.matching(offered).is_some()
    }

    pub fn expose(&self) -> &str {
        &self.value
    }

    pub(crate) fn matching(&self, offered: &[u8]) -> Option<&Token> {
        self.accepted()
            .find(|token| token.value.as_bytes().ct_eq(offered).into())
    }

    /// Itself, and the lent tokens that have not ended.
    pub(crate) fn accepted(&self) -> impl Iterator<Item = &Token> {
        let loans = self.loans.iter();
        let live = loans.filter(|(_, end)| end.is_none_or(|end| SystemTime::now() < end));
        let all = once(self).chain(live.map(|(token, _)| token));
        all.filter(|_| !self.value.is_empty())
    }

    pub(crate) fn label(&self) -> u32 {
        self.label.unwrap_or(0)
    }

    pub(crate) fn is_lent(&self) -> bool {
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
    fn only_current_loans_are_accepted() {
        let token = Token::new("secret".into()).lent_to([("former", None)]);
        let token = token.lent_to([("current", None), ("ended", Some(UNIX_EPOCH))]);
        let accepts = |borrower| token.matches(token.lend(borrower).expose().as_bytes());
        assert_eq!(
            ["current", "former", "ended"].map(accepts),
            [true, false, false]
        );
        assert_eq!(token.expose(), "secret");
    }
}
