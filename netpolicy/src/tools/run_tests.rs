//! Runs the `tests` of a policy file.

use std::fmt;

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::{Ruling, Step, counted, explain_target};
use crate::decision::Rules;
use crate::language::{Action, Origin, Test};
use crate::record::Verdict;
use crate::target::{Destination, Target};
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
    let tests = rules.policy().tests.iter();
    let tests = Vec::from_iter(tests.map(|test| run(rules, test, now)));
    let failed = tests.iter().filter(|test| test.failure.is_some()).count();
    TestReport {
        passed: tests.len() - failed,
        failed,
        tests,
    }
}

fn run(rules: &Rules, test: &Test, now: DateTime<Utc>) -> TestResult {
    let address = test.address.into_iter().map(Destination::from);
    let target = address.fold(test.target.clone(), Target::at);
    let explanation = explain_target(rules, &target, now);
    let actual = explanation.ruling.clone();
    let obstacle = explanation.obstacle();
    let outcome = match obstacle.map(|step| step.verdict) {
        None => Action::Allow,
        Some(Verdict::Ask) => Action::Ask,
        Some(_) => Action::Deny,
    };
    let name = |credential: &Option<String>| match credential {
        Some(name) => format!("the credential `{}`", printable(name)),
        None => "no credential".into(),
    };
    let means_none = |name: &String| name == "none" && actual.credential.is_none();
    let credential = (test.credential.clone()).map(|it| it.filter(|name| !means_none(name)));
    let failure = match &credential {
        _ if outcome != test.expected => {
            let step = obstacle.or(explanation.steps.last());
            Some(step.map_or(actual.to_string(), Step::to_string))
        }
        Some(expected) if *expected != actual.credential => Some(format!(
            "expected {}, but it gets {}",
            name(expected),
            name(&actual.credential)
        )),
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
            Action::Ask => Verdict::Ask,
            Action::Deny => Verdict::Deny,
        },
        actual,
        failure,
    }
}

impl fmt::Display for TestReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for test in &self.tests {
            let outcome = format!("{:5} {}", test.expected, test.target);
            match &test.failure {
                None => writeln!(f, "ok    {outcome}")?,
                Some(failure) => {
                    writeln!(f, "FAIL  {outcome} ({})\n        {failure}", test.origin)?
                }
            }
        }
        let tests = counted(self.tests.len(), "test");
        write!(f, "{tests}: {} passed, {} failed", self.passed, self.failed)
    }
}
