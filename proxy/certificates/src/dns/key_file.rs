//! A TSIG key as BIND's `tsig-keygen` writes it.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hickory_proto::rr::rdata::tsig::TsigAlgorithm;
use hickory_proto::rr::{Name, TSigner};
use zeroize::Zeroizing;

/// How far the two clocks may differ, in seconds.
const FUDGE: u16 = 300;
const SHAPE: &str = "it must hold one key as `tsig-keygen NAME` writes it: \
                     key \"NAME\" { algorithm hmac-sha256; secret \"BASE64\"; };";

pub(super) fn read(path: &Path) -> Result<TSigner> {
    let step = || format!("cannot use the TSIG key file {}", path.display());
    let text = Zeroizing::new(std::fs::read_to_string(path).with_context(step)?);
    parse(&text).with_context(step)
}

/// Errors never quote the text.
fn parse(text: &str) -> Result<TSigner> {
    let (name, algorithm, secret) = match words(text).context(SHAPE)?[..] {
        ["key", name, "algorithm", algorithm, "secret", secret]
        | ["key", name, "secret", secret, "algorithm", algorithm] => (name, algorithm, secret),
        _ => bail!("{SHAPE}"),
    };
    let algorithm = match algorithm.to_ascii_lowercase().as_str() {
        "hmac-sha256" => TsigAlgorithm::HmacSha256,
        "hmac-sha384" => TsigAlgorithm::HmacSha384,
        "hmac-sha512" => TsigAlgorithm::HmacSha512,
        _ => bail!("the algorithm must be hmac-sha256, hmac-sha384 or hmac-sha512"),
    };
    let name = Name::from_ascii(name).map_err(|_| anyhow!("the key's name is not a DNS name"))?;
    let secret = Zeroizing::new(secret.split_whitespace().collect::<String>());
    let secret = STANDARD.decode(&*secret).unwrap_or_default();
    ensure!(!secret.is_empty(), "the secret is not base64");
    Ok(TSigner::new(secret, algorithm, name.to_lowercase(), FUDGE)?)
}

/// Without punctuation, quotes and comments. `None` if a quote or comment does not end.
fn words(mut text: &str) -> Option<Vec<&str>> {
    let separates = |c: char| c.is_whitespace() || "{};".contains(c);
    let mut words = Vec::new();
    loop {
        text = text.trim_start_matches(separates);
        if text.is_empty() {
            return Some(words);
        } else if text.starts_with('#') || text.starts_with("//") {
            text = text.split_once('\n').map_or("", |(_, rest)| rest);
        } else if let Some(comment) = text.strip_prefix("/*") {
            text = comment.split_once("*/")?.1;
        } else {
            let (word, rest) = match text.strip_prefix('"') {
                Some(quoted) => quoted.split_once('"')?,
                None => text.split_at(
                    text.find(|c| separates(c) || c == '"')
                        .unwrap_or(text.len()),
                ),
            };
            words.push(word);
            text = rest;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_order_and_quoting_are_free() {
        for text in [
            "key \"acme.example\" {\n\talgorithm hmac-sha512;\n\tsecret \"//8B\";\n};\n",
            "# ours\nkey ACME.example. { /* key */ secret\"// 8B\"; // x\nalgorithm \"HMAC-SHA512\";};",
        ] {
            let key = parse(text).unwrap();
            assert_eq!(key.signer_name().to_ascii(), "acme.example.");
            assert_eq!(*key.algorithm(), TsigAlgorithm::HmacSha512);
            assert_eq!(key.key(), [255, 255, 1]);
        }
    }

    #[test]
    fn mistakes_are_named_without_the_secret() {
        let good = "key k { algorithm hmac-sha256; secret \"MADEUPAA\"; };";
        for (text, complaint) in [
            ("MADEUPAA".to_owned(), "tsig-keygen"),
            (good.repeat(2), "one key"),
            (good.replace("AA\"", "AA"), "tsig-keygen"),
            (good.replace("sha256", "md5"), "hmac-sha256, "),
            (good.replace("AA", "!"), "not base64"),
        ] {
            let error = format!("{:#}", parse(&text).err().unwrap());
            assert!(
                error.contains(complaint) && !error.contains("MADEUP"),
                "{error}"
            );
        }
    }
}
