//! Runs the `tests` of a policy file.

use std::fmt;

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::{Ruling, counted, explain_target};
use crate::decision::Rules;
use crate::language::{Action, Origin, Test};
use crate::record::Verdict;
use crate::text::printable;

#[derive(Clone, Debug, Serialize)]
pub struct TestReport {
    pub passed: usize,
    pub failed: usize,
    pub tests: Vec<TestResult>,
}

#[derive(Clone, Debug, Serialize)]
pub struct TestResult {
    #[serde(flatten)]
    pub origin: Origin,
    pub target: String,
    pub expected: Verdict,
    pub actual: Ruling,
    /// `None` if the test passed.
    pub failure: Option<String>,
}

/// A test asks what `explain` does. What passes only under `observe` counts as denied, so that
/// the tests say the same before and after a policy is enforced.
pub fn run_tests(rules: &Rules, now: DateTime<Utc>) -> TestReport {
    let tests: Vec<_> = rules
        .policy()
        .tests
        .iter()
        .map(|test| run(rules, test, now))
        .collect();
    let failed = tests.iter().filter(|test| test.failure.is_some()).count();
    TestReport {
        passed: tests.len() - failed,
        failed,
        tests,
    }
}

fn run(rules: &Rules, test: &Test, now: DateTime<Utc>) -> TestResult {
    let target = test
        .address
        .iter()
        .fold(test.target.clone(), |target, &ip| target.at(ip.into()));
    let explanation = explain_target(rules, &target, now);
    let actual = explanation.ruling;
    let obstacle = explanation
        .steps
        .iter()
        .find(|step| step.verdict != Verdict::Allow);
    let name = |credential: &Option<String>| match credential {
        Some(name) => format!("the credential `{}`", printable(name)),
        None => "no credential".into(),
    };
    let means_none = |name: &String| name == "none" && actual.credential.is_none();
    let credential = (test.credential.clone()).map(|it| it.filter(|name| !means_none(name)));
    let failure = match (test.expected, obstacle, &credential) {
        (Action::Allow, Some(step), _) => Some(step.to_string()),
        (Action::Allow, None, Some(expected)) if *expected != actual.credential => Some(format!(
            "expected {}, but it gets {}",
            name(expected),
            name(&actual.credential)
        )),
        (Action::Deny, None, _) => Some(
            explanation
                .steps
                .last()
                .map_or_else(|| actual.to_string(), ToString::to_string),
        ),
        _ => None,
    };
    TestResult {
        origin: test.origin.clone(),
        target: match test.address {
            Some(address) => format!("{} at {address}", printable(&test.text)),
            None => printable(&test.text),
        },
        expected: match test.expected {
            Action::Allow => Verdict::Allow,
            Action::Deny => Verdict::Deny,
        },
        actual,
        failure,
    }
}

impl fmt::Display for TestReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for TestResult {
            origin,
            target,
            expected,
            failure,
            ..
        } in &self.tests
        {
            match failure {
                None => writeln!(f, "ok    {expected:5} {target}")?,
                Some(failure) => writeln!(
                    f,
                    "FAIL  {expected:5} {target} ({origin})\n        {failure}"
                )?,
            }
        }
        write!(
            f,
            "{}: {} passed, {} failed",
            counted(self.tests.len(), "test"),
            self.passed,
            self.failed
        )
    }
}
