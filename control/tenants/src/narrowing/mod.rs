//! A sandbox's own network settings. They narrow its policy and set headers; they never admit.

mod restrictions;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use postern_common::names::Qualified;
use postern_common::{Context, Error, Result};
use postern_netpolicy::{HeaderRules, Hostname, Policy, Rules};
use serde::{Deserialize, Serialize};
use serde_json::json;
use zeroize::Zeroizing;

use crate::policies::{Policies, PolicyChoice};
pub use restrictions::Restrictions;

const MAX_ENTRIES: usize = 1000;
/// Room for a full-length name in four-byte characters.
const MAX_ENTRY_BYTES: usize = 1024;
const MAX_HEADER_BYTES: usize = 1 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Narrowing {
    /// From a key that is bound to the sandbox's policy.
    pub policy: Option<PolicyChoice>,
    /// What its sources were under, if it is a copy under another policy than theirs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inherited: Vec<PolicyChoice>,
    /// The policy of the bound key that made it. Keys bound to that keep the sandbox when an
    /// admin applies another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub binding: Option<Qualified>,
    /// These three are E2B's fields.
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    pub allow_internet: Option<bool>,
    /// [`HeaderSettings`], sealed because a value may be a key.
    pub headers: Option<String>,
    /// Those of E2B's identity tokens, by the names that header rules use.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub audiences: BTreeMap<String, String>,
}

/// Values by header by host.
pub type HeaderSettings = BTreeMap<String, BTreeMap<String, String>>;

impl Policies {
    /// All that a sandbox is under, but for the ceiling.
    pub async fn rules_of(
        &self,
        owner: &str,
        choice: &PolicyChoice,
        narrowing: &Narrowing,
    ) -> Result<Rules> {
        let mut rules = self.rules(choice, owner).await?;
        if let Some(choice) = &narrowing.policy {
            rules = rules.narrowed_by(self.to_enforce(owner, choice).await?);
        }
        for choice in &narrowing.inherited {
            rules = rules.inheriting(self.to_enforce(owner, choice).await?);
        }
        if let Some(policy) = narrowing.lists_as_policy()? {
            rules = rules.narrowed_by(Arc::new(policy));
        }
        let headers = self.open_headers(owner, narrowing)?;
        Ok(rules.setting(header_rules(owner, &headers, narrowing)?))
    }

    /// Also says whether they name a secret, or an identity token of `narrowing`.
    pub fn seal_headers(
        &self,
        owner: &str,
        headers: &HeaderSettings,
        narrowing: &Narrowing,
    ) -> Result<(Option<String>, bool)> {
        let name_secrets = header_rules(owner, headers, narrowing)?.name_secrets();
        let plain =
            Zeroizing::new(serde_json::to_vec(headers).context("cannot encode the header rules")?);
        if plain.len() > MAX_HEADER_BYTES {
            return Err(Error::Invalid(format!(
                "network.rules takes at most {} MiB",
                MAX_HEADER_BYTES >> 20
            )));
        }
        let sealed = (!headers.is_empty()).then(|| self.store.seal(&purpose(owner), &plain));
        Ok((sealed, name_secrets))
    }

    pub fn open_headers(&self, owner: &str, narrowing: &Narrowing) -> Result<HeaderSettings> {
        let Some(sealed) = &narrowing.headers else {
            return Ok(HeaderSettings::new());
        };
        let plain = self.store.unseal(&purpose(owner), sealed)?;
        serde_json::from_slice(&plain)
            .map_err(|_| Error::Failed("the header rules are damaged".into()))
    }
}

fn purpose(owner: &str) -> String {
    format!("header rules of {owner}")
}

fn header_rules(
    owner: &str,
    settings: &HeaderSettings,
    narrowing: &Narrowing,
) -> Result<HeaderRules> {
    let mut rules = HeaderRules::default();
    for (host, headers) in settings {
        for (name, value) in headers {
            let qualify = |secret: &str| Qualified::new(owner, secret).to_string();
            let added = rules.add(host, name, value, &narrowing.audiences, qualify);
            added.map_err(|problem| Error::Invalid(format!("network.rules: {problem}")))?;
        }
    }
    Ok(rules)
}

impl Narrowing {
    /// Its own policies, and the one that it narrows.
    pub fn policies_with(&self, policy: Option<&PolicyChoice>) -> Vec<PolicyChoice> {
        let own = self.policy.iter().chain(&self.inherited);
        own.chain(policy).cloned().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.policy.is_none() && self.inherited.is_empty() && !self.has_lists()
    }

    pub fn has_lists(&self) -> bool {
        !self.allow_out.is_empty()
            || !self.deny_out.is_empty()
            || self.allow_internet == Some(false)
    }

    /// Takes E2B's fields from `other`, but for its header rules.
    pub fn set_lists(&mut self, other: &Narrowing) {
        self.allow_out.clone_from(&other.allow_out);
        self.deny_out.clone_from(&other.deny_out);
        self.allow_internet = other.allow_internet;
    }

    /// Whether its lists are known to admit nothing that those of `other` forbid.
    pub fn lists_stay_within(&self, other: &Narrowing) -> bool {
        let is_offline = |narrowing: &Narrowing| narrowing.allow_internet == Some(false);
        !other.has_lists()
            || (is_offline(self) && self.allow_out.is_empty())
            || (self.allow_out == other.allow_out
                && self.deny_out == other.deny_out
                && is_offline(self) == is_offline(other))
    }

    /// `None` if the lists forbid nothing.
    pub fn lists_as_policy(&self) -> Result<Option<Policy>> {
        let allowed = Entries::of("allowOut", &self.allow_out)?;
        let denied = Entries::of("denyOut", &self.deny_out)?;
        let is_allow_list = denied.has_everything()
            || self.allow_internet == Some(false)
            || (self.deny_out.is_empty() && !self.allow_out.is_empty());
        let document = if is_allow_list && !allowed.has_everything() {
            json!({"default": "deny", "allow": allowed.as_allow_rules()})
        } else {
            let left = denied.without(&allowed)?;
            if left.is_empty() {
                return Ok(None);
            }
            json!({"default": "allow", "deny": left})
        };
        let policy = Policy::parse("allowOut and denyOut", document.to_string().as_bytes())?;
        Ok(Some(policy))
    }
}

struct Entries {
    ranges: Vec<IpNet>,
    names: Vec<String>,
}

impl Entries {
    fn of(field: &str, entries: &[String]) -> Result<Entries> {
        if entries.len() > MAX_ENTRIES {
            return Err(Error::Invalid(format!(
                "{field} takes at most {MAX_ENTRIES} entries; use a policy for more"
            )));
        }
        let (mut ranges, mut names) = (Vec::new(), Vec::new());
        for entry in entries {
            if entry.len() > MAX_ENTRY_BYTES {
                return Err(Error::Invalid(format!(
                    "an entry of {field} has at most {MAX_ENTRY_BYTES} bytes"
                )));
            }
            let name = entry.trim_end_matches('.').to_ascii_lowercase();
            let host = name.strip_prefix("*.").unwrap_or(&name);
            let address = || entry.parse::<IpAddr>().map(IpNet::from);
            if let Ok(range) = entry.parse::<IpNet>().or_else(|_| address()) {
                ranges.push(range.trunc());
            } else if host.parse::<Hostname>().is_ok() {
                names.push(name);
            } else {
                return Err(Error::Invalid(format!(
                    "{field} cannot have {entry:?}; give an address, a range such as 0.0.0.0/0, a name, or *. and a name"
                )));
            }
        }
        Ok(Entries { ranges, names })
    }

    fn has_everything(&self) -> bool {
        let is_all = |range: &IpNet| range.addr().is_ipv4() && range.prefix_len() == 0;
        self.ranges.iter().any(is_all)
    }

    fn as_allow_rules(&self) -> Vec<String> {
        let tcp_and_udp = |range: &IpNet| [range.to_string(), format!("udp://{range}")];
        let ranges = self.ranges.iter().flat_map(tcp_and_udp);
        ranges.chain(self.names.iter().cloned()).collect()
    }

    fn without(self, allowed: &Entries) -> Result<Vec<String>> {
        let covers = |pattern: &str, name: &str| {
            let suffix = pattern.strip_prefix('*');
            pattern == name || suffix.is_some_and(|suffix| name.ends_with(suffix))
        };
        let mut left = self.names;
        left.retain(|name| !allowed.names.iter().any(|pattern| covers(pattern, name)));
        for denied in &left {
            if let Some(name) = allowed.names.iter().find(|name| covers(denied, name)) {
                return Err(Error::Invalid(format!(
                    "allowOut cannot except {name} from {denied} in denyOut; deny the other names one by one, or deny 0.0.0.0/0"
                )));
            }
        }
        let mut ranges = self.ranges;
        while let Some(range) = ranges.pop() {
            if allowed.ranges.iter().any(|hole| hole.contains(&range)) {
                continue;
            }
            if allowed.ranges.iter().any(|hole| range.contains(hole)) {
                ranges.extend(range.subnets(range.prefix_len() + 1).into_iter().flatten());
            } else {
                left.push(range.to_string());
            }
            if left.len() > 16 * MAX_ENTRIES {
                return Err(Error::Invalid(
                    "allowOut cuts denyOut into too many ranges; use a policy".into(),
                ));
            }
        }
        Ok(left)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(allow_out: &str, deny_out: &str, target: &str) -> bool {
        let list = |text: &str| text.split_whitespace().map(str::to_owned).collect();
        let narrowing = Narrowing {
            allow_out: list(allow_out),
            deny_out: list(deny_out),
            ..Narrowing::default()
        };
        let open = Rules::from(Policy::preset("open").unwrap());
        let rules = narrowing
            .lists_as_policy()
            .unwrap()
            .into_iter()
            .map(Arc::new)
            .fold(open, Rules::narrowed_by);
        rules
            .decide(&target.parse().unwrap(), chrono::Utc::now())
            .is_ok()
    }

    #[test]
    fn the_lists_mean_what_the_manual_says() {
        for (allow_out, deny_out, passes, fails) in [
            (
                "a.example.test",
                "",
                "a.example.test:443",
                "b.example.test:443",
            ),
            (
                "*.example.test",
                "0.0.0.0/0",
                "a.b.example.test:80",
                "example.test:443",
            ),
            (
                "192.0.2.7/24",
                "0.0.0.0/0",
                "udp://192.0.2.9:123",
                "[2001:db8::1]:443",
            ),
            (
                "2001:db8::/32",
                "",
                "udp://[2001:db8::1]:123",
                "192.0.2.1:443",
            ),
            ("192.0.2.7", "192.0.2.0/24", "192.0.2.7:22", "192.0.2.6:22"),
            (
                "192.0.2.0/24",
                "192.0.2.7 b.example.test",
                "192.0.2.7:22",
                "b.example.test:443",
            ),
            ("", "*.example.test", "203.0.113.1:22", "a.example.test:22"),
            (
                "0.0.0.0/0",
                "0.0.0.0/0 b.example.test",
                "a.example.test:443",
                "b.example.test:443",
            ),
        ] {
            assert!(allows(allow_out, deny_out, passes), "{passes}");
            assert!(!allows(allow_out, deny_out, fails), "{fails}");
        }
    }

    #[test]
    fn an_allowed_range_never_opens_what_the_policy_closes() {
        assert!(!allows("10.0.0.0/8", "", "10.1.2.3:443"));
    }
}
