//! A policy as one self-contained JSON document, the form that is stored and sent.

use serde_json::{Map, Value, json};

use super::credential::Credential;
use super::file::{FORMAT_VERSION, Test};
use super::path::PathPattern;
use super::quantity::{format_instant, format_size};
use super::rule::{Action, Terms};
use super::{Mode, Policy};

impl Policy {
    /// Includes are inlined. Parsing it gives a policy that decides alike and names rules alike.
    pub fn document(&self) -> Value {
        let rules = |action| self.terms(action).map(Terms::document).collect();
        let named = |each: &Credential| (each.name.clone(), Value::from_iter(each.entries()));
        let credentials = self.credentials().map(named);
        let mode = (self.mode == Mode::Observe).then_some("observe");
        let limits = object([
            ("bandwidth", json!(self.limits.bandwidth.map(format_size))),
            ("connections", json!(self.limits.connections)),
            ("lookups", json!(self.limits.lookups)),
        ]);
        object([
            ("version", json!(FORMAT_VERSION)),
            ("default", json!(self.stated_default())),
            ("mode", json!(mode)),
            ("allow", rules(Action::Allow)),
            ("ask", rules(Action::Ask)),
            ("deny", rules(Action::Deny)),
            ("credentials", Value::Object(credentials.collect())),
            ("limits", limits),
            ("tests", self.tests.iter().map(Test::document).collect()),
        ])
    }
}

impl Terms {
    pub(crate) fn document(&self) -> Value {
        let host = json!(self.endpoint.to_string());
        if *self == Terms::bare(self.action, self.endpoint.clone()) {
            return host;
        }
        let paths = self.paths.iter().map(PathPattern::as_str);
        let mut rule = object([
            ("name", json!(self.name)),
            ("host", host),
            ("methods", json!(self.methods)),
            ("paths", paths.collect()),
            ("git", json!(self.git.as_ref().map(|git| git.document()))),
            ("internal", json!(self.internal.then_some(true))),
            ("credential", json!(self.stated_credential())),
            ("aws_actions", json!(self.aws_actions)),
            ("until", json!(self.until.map(format_instant))),
            ("max_upload", json!(self.max_upload.map(format_size))),
        ]);
        if let Some(calls) = &self.calls {
            rule[calls.dialect.key()] = calls.document();
        }
        rule
    }
}

impl Test {
    fn document(&self) -> Value {
        let expected = self.expected.to_string();
        let mut test = object([
            (&*expected, json!(self.text)),
            ("address", json!(self.address)),
        ]);
        if let Some(credential) = &self.credential {
            test["credential"] = json!(credential);
        }
        test
    }
}

/// Leaves out what is null or empty.
fn object<const N: usize>(entries: [(&str, Value); N]) -> Value {
    let stated = entries.into_iter().filter(|(_, value)| {
        !value.is_null()
            && !value.as_array().is_some_and(Vec::is_empty)
            && !value.as_object().is_some_and(Map::is_empty)
    });
    Value::Object(stated.map(|(key, value)| (key.into(), value)).collect())
}
