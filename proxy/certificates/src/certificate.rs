//! A chain and its key, known to belong together.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, bail, ensure};
use humantime::format_rfc3339_seconds;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::extensions::GeneralName;
use x509_parser::parse_x509_certificate;
use x509_parser::time::ASN1Time;

const SHORT_LIFE: Duration = Duration::from_secs(10 * 24 * 3600);
/// The end of the year 9999, beyond which a time cannot be written.
const LAST_SECOND: i64 = 253_402_300_799;

pub(crate) struct Certificate {
    pub keys: Arc<CertifiedKey>,
    names: Vec<String>,
    not_before: SystemTime,
    pub not_after: SystemTime,
}

impl Certificate {
    /// Errors never quote the input, which holds a key.
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Certificate> {
        let chain = read_chain(chain)?;
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| anyhow!("the key file holds no complete, unencrypted PEM private key"))?;
        let (_, leaf) = parse_x509_certificate(&chain[0]).context("the certificate is damaged")?;
        let alternatives = leaf.subject_alternative_name();
        let alternatives = alternatives.context("the certificate's names are damaged")?;
        let names = alternatives.iter().flat_map(|all| &all.value.general_names);
        let names = names.filter_map(host_of).collect();
        let (not_before, not_after) = (leaf.validity().not_before, leaf.validity().not_after);
        let keys = match CertifiedKey::from_der(chain, key, &postern_common::tls_provider()) {
            Ok(keys) => Arc::new(keys),
            Err(rustls::Error::InconsistentKeys(_)) => {
                bail!("the key does not belong to the first certificate of the chain")
            }
            Err(error) => bail!(
                "{error}; use an X.509 v3 certificate with an RSA (2048 to 4096 bits), P-256, \
                 P-384 or Ed25519 key"
            ),
        };
        Ok(Certificate {
            keys,
            names,
            not_before: system_time(not_before),
            not_after: system_time(not_after),
        })
    }

    /// `name` may itself be a wildcard, which only the same wildcard covers.
    pub fn covers(&self, name: &str) -> bool {
        let parent = name.split_once('.').map(|(_, parent)| parent);
        self.names.iter().any(|own| match own.strip_prefix("*.") {
            Some(base) => parent == Some(base),
            None => own == name.trim_matches(['[', ']']),
        })
    }

    pub fn is_valid_now(&self) -> bool {
        (self.not_before..=self.not_after).contains(&SystemTime::now())
    }

    pub fn validity(&self) -> String {
        let [from, to] = [self.not_before, self.not_after].map(format_rfc3339_seconds);
        format!("from {from} to {to}")
    }

    pub fn lifetime(&self) -> Duration {
        let lifetime = self.not_after.duration_since(self.not_before);
        lifetime.unwrap_or_default()
    }

    /// Leaves a third of its life to mend a failing renewal, or half of a short one.
    pub fn renewal_time(&self) -> SystemTime {
        let share = if self.lifetime() < SHORT_LIFE { 2 } else { 3 };
        self.not_after - self.lifetime() / share
    }
}

/// At least one certificate.
pub(crate) fn read_chain(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let broken = || anyhow!("the chain is cut short or damaged");
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    let chain = chain.map_err(|_| broken())?;
    ensure!(!chain.is_empty(), "the chain holds no PEM certificate");
    // The parser takes half of a BEGIN line for a comment.
    let last = pem.trim_ascii_end().rsplit(|byte| *byte == b'\n').next();
    if last.is_some_and(|line| line.starts_with(b"-") && !line.starts_with(b"-----END ")) {
        return Err(broken());
    }
    Ok(chain)
}

fn host_of(name: &GeneralName) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => Some(name.to_ascii_lowercase()),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            let address = v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
            Some(address.ok()?.to_string())
        }
        _ => None,
    }
}

fn system_time(time: ASN1Time) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(time.timestamp().clamp(0, LAST_SECOND).cast_unsigned())
}

#[cfg(test)]
mod tests {
    use postern_harness::TestCa;
    use rcgen::date_time_ymd;

    use super::*;

    fn pair(names: &[&str], last_day: (u8, u8)) -> (Vec<u8>, Vec<u8>) {
        let ca = TestCa::new().unwrap();
        let leaf = ca.leaf_with(names, |params| {
            params.not_before = date_time_ymd(2021, 1, 1);
            params.not_after = date_time_ymd(2021, last_day.0, last_day.1);
        });
        let leaf = leaf.unwrap();
        let chain = std::fs::read_to_string(leaf.certificate_file).unwrap() + &ca.pem();
        (chain.into(), std::fs::read(leaf.key_file).unwrap())
    }

    #[test]
    fn a_wildcard_covers_one_label() {
        let (chain, key) = pair(&["*.Example.test", "a.other.test", "2001:db8::1"], (4, 1));
        let certificate = Certificate::from_pem(&chain, &key).unwrap();
        for name in [
            "*.example.test",
            "x.example.test",
            "a.other.test",
            "[2001:db8::1]",
        ] {
            assert!(certificate.covers(name), "{name}");
        }
        for name in ["example.test", "*.x.example.test", "*.other.test"] {
            assert!(!certificate.covers(name), "{name}");
        }
    }

    #[test]
    fn renewal_leaves_a_third_of_a_long_life_and_half_of_a_short_one() {
        for (last_day, due) in [
            ((4, 1), "2021-03-02T00:00:00Z"),
            ((1, 7), "2021-01-04T00:00:00Z"),
        ] {
            let (chain, key) = pair(&["example.test"], last_day);
            let time = Certificate::from_pem(&chain, &key).unwrap().renewal_time();
            assert_eq!(format_rfc3339_seconds(time).to_string(), due);
        }
    }

    #[test]
    fn a_chain_is_refused_wherever_it_is_cut_but_between_certificates() {
        let (chain, _) = pair(&["example.test"], (4, 1));
        for length in 0..chain.len() {
            let part = &chain[..length];
            let whole = part
                .trim_ascii_end()
                .ends_with(b"-----END CERTIFICATE-----");
            assert_eq!(read_chain(part).is_ok(), whole, "{length}");
        }
    }

    #[test]
    fn one_file_may_hold_both_but_a_strange_key_is_refused() {
        let (chain, key) = pair(&["example.test"], (4, 1));
        let both = [&key[..], &chain].concat();
        assert_eq!(
            Certificate::from_pem(&both, &both).unwrap().keys.cert.len(),
            2
        );
        let (_, other) = pair(&["example.test"], (4, 1));
        let error = Certificate::from_pem(&chain, &other).err().unwrap();
        assert!(error.to_string().contains("does not belong"), "{error}");
    }
}
