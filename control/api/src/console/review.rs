//! What `postern policy check`, `test`, `explain` and `diff` say about a draft. Nothing is changed.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use chrono::{DateTime, Utc};

use postern_common::{Error, blocking};
use postern_netpolicy::{
    Effect, LogQuery, Origin, Policy, PolicyError, Record, Rules, Verdict, diff, explain, replay,
    run_tests,
};
use postern_tenants::Approvals;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::parse_body;
use crate::{Caller, Reply, Shared};

/// What messages call the draft. An origin with another name lies in an included preset.
const DRAFT: &str = "policy";
const RECORDS_REPLAYED: usize = 5000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PolicyDraft {
    /// YAML or JSON text. It may include presets, but no files.
    policy: String,
    /// The text of a policy to compare it with.
    base: Option<String>,
    /// A sandbox whose narrowings also apply, and whose recent traffic is compared.
    sandbox: Option<String>,
    /// A target to try, as for `postern policy explain`.
    target: Option<String>,
    /// Try it under all that holds for `sandbox` now, in place of the draft.
    #[serde(default, rename = "inForce")]
    in_force: bool,
}

#[derive(Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct PolicyReview {
    /// The first error. If there is one, all else is empty.
    error: Option<PolicyProblem>,
    rules: usize,
    warnings: Vec<PolicyProblem>,
    tests: Vec<PolicyTest>,
    diff: Option<PolicyDiff>,
    trial: Option<PolicyTrial>,
    /// Whether applying it to the sandbox would drop a narrowing that came from a bound key or
    /// from its source.
    lifts_narrowing: bool,
}

#[derive(Serialize, JsonSchema)]
struct PolicyProblem {
    /// From 1. Null if it concerns the whole draft, or a preset that it includes.
    line: Option<usize>,
    column: Option<usize>,
    message: String,
    help: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct PolicyTest {
    line: usize,
    target: String,
    expected: &'static str,
    /// Null if it passed.
    failure: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct PolicyDiff {
    removed: Vec<String>,
    added: Vec<String>,
    traffic: Vec<TrafficChange>,
    /// False if the policies are too large for `traffic` to be searched to the end.
    complete: bool,
    /// What else it would let a sandbox do.
    loosened: Vec<String>,
    /// What the sandbox did lately that would fare differently.
    recorded: Vec<TrafficChange>,
}

#[derive(Serialize, JsonSchema)]
struct TrafficChange {
    #[schemars(with = "String")]
    effect: Effect,
    traffic: String,
    before: String,
    after: String,
    /// How often it was recorded.
    count: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
struct PolicyTrial {
    /// Null if the target cannot be read; `reasons` then says why.
    allowed: Option<bool>,
    /// Whether it would wait for a person.
    asks: bool,
    reasons: Vec<String>,
    suggestion: Option<String>,
}

/// What a draft is judged with.
struct Setting {
    ceiling: Option<Arc<Policy>>,
    narrowings: Vec<Arc<Policy>>,
    records: Vec<Record>,
    approvals: Arc<Approvals>,
    in_force: Option<Rules>,
}

pub(super) async fn review(api: Shared, caller: Caller, body: Bytes) -> Reply<Json<PolicyReview>> {
    let draft: PolicyDraft = parse_body(&body)?;
    let turn = api.quotas.review_permit(&caller.owner).await;
    let mut setting = Setting {
        ceiling: api.policies.ceiling()?,
        narrowings: Vec::new(),
        records: Vec::new(),
        approvals: Arc::default(),
        in_force: None,
    };
    let mut lifts_narrowing = false;
    if let Some(reference) = &draft.sandbox {
        let sandbox = api.sandbox(&caller, reference)?;
        let mut settings = sandbox.settings();
        setting.approvals = settings.approvals.clone();
        if draft.in_force {
            setting.in_force = Some(api.rules_of(&sandbox).await?);
        }
        if caller.policy.is_none() {
            let narrowing = &mut settings.narrowing;
            lifts_narrowing = narrowing.policy.take().is_some() || !narrowing.inherited.is_empty();
            narrowing.inherited.clear();
        }
        let in_force = settings.rules(&api.policies, &sandbox.policy()).await?;
        setting.narrowings = in_force.narrowings().to_vec();
        if draft.base.is_some() {
            let recent = LogQuery {
                sandboxes: Some([sandbox.id.to_string()].into()),
                limit: Some(RECORDS_REPLAYED),
                ..LogQuery::default()
            };
            setting.records = api.search_log(&recent).await?;
        }
    }
    let reviewed = blocking(move || {
        let _turn = turn;
        setting.review(&draft)
    });
    Ok(Json(PolicyReview {
        lifts_narrowing,
        ..reviewed.await??
    }))
}

impl Setting {
    fn review(&self, draft: &PolicyDraft) -> Result<PolicyReview, Error> {
        let now = Utc::now();
        let storable = |rules: Rules| rules.policy().check_storable().map(|()| rules);
        let rules = match self.rules(DRAFT, &draft.policy).and_then(storable) {
            Ok(rules) => rules,
            Err(error) => {
                return Ok(PolicyReview {
                    error: Some(PolicyProblem::of_error(&error)),
                    ..PolicyReview::default()
                });
            }
        };
        let base = draft.base.as_deref().map(|base| self.rules("base", base));
        let warnings = rules.policy().warnings_at(now).into_iter();
        let tests = run_tests(&rules, now).tests.into_iter();
        let tests = tests.map(|test| PolicyTest {
            line: test.origin.position.line,
            target: test.target,
            expected: test.expected.as_str(),
            // The report pads it into columns.
            failure: test
                .failure
                .map(|text| text.split_whitespace().collect::<Vec<_>>().join(" ")),
        });
        Ok(PolicyReview {
            error: None,
            rules: rules.policy().rule_count(),
            warnings: warnings
                .map(|warning| PolicyProblem::at(&warning.origin, warning.message))
                .collect(),
            tests: tests.collect(),
            diff: base.transpose()?.map(|it| self.compare(&it, &rules, now)),
            trial: draft.target.as_ref().map(|it| {
                let drafted = || self.approvals.added_to(rules.clone());
                try_target(&self.in_force.clone().unwrap_or_else(drafted), it, now)
            }),
            lifts_narrowing: false,
        })
    }

    fn rules(&self, name: &str, text: &str) -> Result<Rules, PolicyError> {
        let policy = Arc::new(Policy::parse(name, text.as_bytes())?);
        let rules = Rules::new(policy, self.ceiling.clone());
        let narrowings = self.narrowings.iter().cloned();
        Ok(narrowings.fold(rules, Rules::narrowed_by))
    }

    fn compare(&self, old: &Rules, new: &Rules, now: DateTime<Utc>) -> PolicyDiff {
        let found = diff(old, new, now);
        let traffic = found.traffic.into_iter().map(|change| TrafficChange {
            effect: change.effect,
            traffic: change.traffic,
            before: change.before.to_string(),
            after: change.after.to_string(),
            count: None,
        });
        let recorded = replay(old, new, &self.records, now).changes.into_iter();
        let recorded = recorded.map(|change| TrafficChange {
            effect: change.effect,
            traffic: change.target,
            before: change.before.to_string(),
            after: change.after.to_string(),
            count: Some(change.count),
        });
        PolicyDiff {
            removed: found.removed,
            added: found.added,
            traffic: traffic.collect(),
            complete: found.complete,
            loosened: found.loosened,
            recorded: recorded.collect(),
        }
    }
}

fn try_target(rules: &Rules, target: &str, now: DateTime<Utc>) -> PolicyTrial {
    match explain(rules, target, now) {
        Ok(explanation) => {
            let deciding = explanation.obstacle().or(explanation.steps.last());
            let deciding = deciding.map(|step| step.reason.clone());
            PolicyTrial {
                allowed: Some(explanation.allowed),
                asks: explanation.ruling.verdict == Verdict::Ask,
                reasons: deciding.into_iter().chain(explanation.notes).collect(),
                suggestion: explanation.suggestion,
            }
        }
        Err(error) => PolicyTrial {
            allowed: None,
            asks: false,
            reasons: vec![error.to_string()],
            suggestion: None,
        },
    }
}

impl PolicyProblem {
    fn of_error(error: &PolicyError) -> PolicyProblem {
        PolicyProblem {
            line: error.position().map(|position| position.line),
            column: error.position().map(|position| position.column),
            message: error.message().to_owned(),
            help: error.help().map(str::to_owned),
        }
    }

    fn at(origin: &Origin, message: String) -> PolicyProblem {
        let position = (*origin.file == *DRAFT).then_some(origin.position);
        PolicyProblem {
            line: position.map(|position| position.line),
            column: position.map(|position| position.column),
            message,
            help: position.is_none().then(|| format!("at {origin}")),
        }
    }
}
