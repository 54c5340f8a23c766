//! Rules and credentials as a person would write them.

use serde_json::Value;

use super::credential::Credential;
use super::quantity::{format_instant, format_size};
use super::rule::Terms;
use crate::text::yaml_scalar;

impl Terms {
    /// On one line, in the short form if that says it all.
    pub fn to_yaml(&self) -> String {
        let paths = |paths: &[String]| format!(" [{}]", paths.join(", "));
        match &self.yaml_fields(paths)[..] {
            [_] => yaml_scalar(&self.endpoint.to_string()),
            fields => format!("{{{}}}", fields.join(", ")),
        }
    }

    /// As an entry of a list, with one key or path a line.
    pub fn to_yaml_block(&self) -> String {
        let paths = |paths: &[String]| format!("\n      - {}", paths.join("\n      - "));
        format!("  - {}", self.yaml_fields(paths).join("\n    "))
    }

    fn yaml_fields(&self, write_paths: impl Fn(&[String]) -> String) -> Vec<String> {
        let paths = Vec::from_iter(self.paths.iter().map(|path| yaml_scalar(path.as_str())));
        let text = |key: &str, value: &str| format!("{key}: {}", yaml_scalar(value));
        let git = self.git.as_ref();
        let fields = [
            self.name.as_ref().map(|name| text("name", name)),
            Some(text("host", &self.endpoint.to_string())),
            (!self.methods.is_empty()).then(|| format!("methods: [{}]", self.methods.join(", "))),
            (!paths.is_empty()).then(|| format!("paths:{}", write_paths(&paths))),
            git.map(|git| format!("git: {}", git.to_yaml())),
            self.calls.as_ref().map(|calls| calls.to_yaml()),
            self.internal.then(|| "internal: true".into()),
            self.stated_credential()
                .map(|name| text("credential", name)),
            (!self.aws_actions.is_empty())
                .then(|| format!("aws_actions: {}", Value::from(self.aws_actions.clone()))),
            self.until
                .map(|until| format!("until: {}", format_instant(until))),
            self.max_upload
                .map(|bytes| format!("max_upload: {}", format_size(bytes))),
        ];
        fields.into_iter().flatten().collect()
    }
}

impl Credential {
    pub(crate) fn to_yaml(&self) -> String {
        let entry = |(key, value)| match value {
            Value::String(text) => format!("{key}: {}", yaml_scalar(&text)),
            other => format!("{key}: {other}"),
        };
        let entries: Vec<_> = self.entries().into_iter().map(entry).collect();
        format!("{{{}}}", entries.join(", "))
    }
}
