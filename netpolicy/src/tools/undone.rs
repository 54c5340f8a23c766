//! Finds the plain rules that admit what a `git`, `mcp` or `graphql` rule was written to refuse.

use chrono::{DateTime, Utc};

use super::warnings::MAX_NEIGHBOURS;
use crate::git::RECEIVE_PACK;
use crate::host::Host;
use crate::language::{HostPattern, Policy, Readings, Rule};
use crate::operation::{CallKind, Dialect};
use crate::target::{Protocol, Target};

impl Policy {
    /// For a `git` rule whose limit on pushes another rule, or the default, bypasses.
    pub(super) fn bypassed_git_rule(&self, rule: &Rule, now: DateTime<Utc>) -> Option<String> {
        let git = rule.terms.git.as_ref().filter(|_| !rule.asks())?;
        let host = match rule.hosts() {
            HostPattern::Range(range) => Host::Address(range.addr()),
            names => names.to_string().replace('*', "x").parse().ok()?,
        };
        let port = if rule.ports.contains(443) {
            443
        } else {
            rule.ports.first()
        };
        // Without its refs, only a rule that reads none admits a push.
        let paths = git.paths.iter().map(|path| path.as_str());
        let pushes = paths
            .filter(|path| path.ends_with(RECEIVE_PACK))
            .map(|path| {
                let path = path.replace("**", "x/x").replace('*', "x");
                Target::request(true, host.clone(), port, "POST", path)
            });
        let ssh = Target::connection(Protocol::Tcp, host.clone(), 22).into_opaque();
        // GitHub and GitLab also take SSH there, for networks that close port 22.
        let other_ssh = ["ssh", "altssh"].into_iter().filter_map(|label| {
            let host = format!("{label}.{host}").parse().ok()?;
            Some(Target::connection(Protocol::Tcp, host, 443).into_opaque())
        });
        let mut targets = pushes.take(MAX_NEIGHBOURS).chain([ssh]).chain(other_ssh);
        targets.find_map(|target| {
            let permit = self.judge_alone(&target, now).ok()?;
            let way = match target {
                Target::Request { .. } => "over HTTPS".into(),
                _ => format!("over SSH, at {target}"),
            };
            Some(bypass_message(rule, permit.rule(), &way))
        })
    }

    /// For a `paths` rule about one of the repositories that a `git` rule's wildcard stands for.
    pub(super) fn bypassing_path_rule(
        &self,
        rule: &Rule,
        neighbours: &[&Rule],
        now: DateTime<Utc>,
    ) -> Option<String> {
        if !rule.allows_unasked() || rule.terms.git.is_some() {
            return None;
        }
        let gits = neighbours.iter().filter(|other| other.is_live(now));
        let gits = Vec::from_iter(gits.filter_map(|it| Some((it, it.terms.git.as_ref()?))));
        let paths = rule.paths().iter().filter(|_| !gits.is_empty());
        paths.take(MAX_NEIGHBOURS).find_map(|path| {
            let path = path.as_str().trim_end_matches(RECEIVE_PACK);
            let folder = path.trim_end_matches('*').trim_end_matches('/');
            let push = format!("{}/{RECEIVE_PACK}", folder.replace('*', "x"));
            let push = Readings::of(&push).ok()?;
            let admits = rule.admits_request("POST", &push, None);
            let (other, _) = gits.iter().find(|(_, git)| admits && git.concerns(&push))?;
            let is_reported = self.bypassed_git_rule(other, now).is_some();
            (!is_reported)
                .then(|| bypass_message(other, &rule.label, &format!("over HTTPS to {folder}")))
        })
    }
}

fn bypass_message(git_rule: &Rule, bypass: &str, way: &str) -> String {
    let label = &git_rule.label;
    format!("`{label}` limits pushes, but `{bypass}` admits every push {way}")
}

/// `neighbours` cover the rule's hosts, so a pair with different hosts shows from one side only.
pub(super) fn undone_calls(
    rule: &Rule,
    neighbours: &[&Rule],
    now: DateTime<Utc>,
) -> Option<String> {
    neighbours
        .iter()
        .filter(|other| other.is_live(now))
        .find_map(|other| {
            let reversed = || undoes(rule, other).filter(|_| other.hosts() != rule.hosts());
            undoes(other, rule).or_else(reversed)
        })
}

fn undoes(plain: &Rule, strict: &Rule) -> Option<String> {
    let calls = strict
        .terms
        .calls
        .as_ref()
        .filter(|_| strict.allows_unasked())?;
    let is_plain = plain.allows_unasked()
        && plain.is_http()
        && plain.terms.calls.is_none()
        && plain.terms.git.is_none();
    let shares_paths = plain.paths().is_empty()
        || (plain.paths().iter()).any(|own| strict.paths().iter().any(|path| path.overlaps(own)));
    let has = |method| plain.terms.methods.is_empty() || plain.terms.methods.contains(&method);
    let lacks = |kind| !calls.lists(kind, "*");
    let admitted = match calls.dialect {
        _ if !is_plain || !shares_paths => return None,
        Dialect::Mcp if has("POST") && lacks(CallKind::Tool) => "every tool",
        Dialect::GraphQl if has("POST") && lacks(CallKind::Mutation) => "every mutation",
        Dialect::GraphQl if (has("POST") || has("GET")) && lacks(CallKind::Query) => "every query",
        _ => return None,
    };
    Some(format!(
        "`{}` limits calls, but {} admits {admitted} there",
        strict.label,
        plain.citation()
    ))
}

/// Another endpoint under the wildcard would act on a request without reading the call in it.
pub(super) fn wide_endpoint(rule: &Rule) -> Option<String> {
    let calls = rule.terms.calls.as_ref().filter(|_| rule.allows())?;
    let path = rule
        .paths()
        .iter()
        .find(|path| path.as_str().contains("**"))?;
    Some(format!(
        "`{}` may match more than the {} endpoint, and its other paths would not be limited; list the endpoint's own",
        path.as_str(),
        calls.dialect.key()
    ))
}
