//! Seeded properties over random policies and targets.

use std::ops::RangeInclusive;
use std::sync::Arc;

use fastrand::Rng;
use ipnet::IpNet;
use postern_netpolicy::{
    Effect, Layer, NameSource, Protocol, Record, Rules, Target, WarningKind, diff, explain_target,
    learn,
};

use crate::model::{Model, random_target};
use crate::{now, policy, rules};

const TARGETS: usize = 150;

fn seeds(count: u64) -> impl Iterator<Item = Rng> {
    (0..count).map(Rng::with_seed)
}

fn random_rules(random: &mut Rng) -> (Model, Option<Model>, Rules) {
    let own = Model::random(random);
    let ceiling = (random.u8(..3) == 0).then(|| Model::random(random));
    let compile = |model: &Model| Arc::new(policy(&model.text()));
    let rules = Rules::new(compile(&own), ceiling.as_ref().map(compile));
    (own, ceiling, rules)
}

#[test]
fn the_indexed_decision_equals_the_naive_model() {
    let mut verdicts = [0; 2];
    for mut random in seeds(600) {
        let (own, ceiling, rules) = random_rules(&mut random);
        for target in (0..TARGETS).map(|_| random_target(&mut random)) {
            let expected = own.allows(&target, false)
                && ceiling.iter().all(|model| model.allows(&target, true));
            let decision = rules.decide(&target, now());
            assert_eq!(
                decision.is_ok(),
                expected,
                "{target:?}: {decision:?}\n{}",
                rules.summary(now())
            );
            verdicts[usize::from(expected)] += 1;
        }
    }
    assert!(verdicts.iter().all(|&count| count > 10_000), "{verdicts:?}");
}

#[test]
fn neither_order_nor_saving_changes_a_decision_or_its_rule() {
    for mut random in seeds(200) {
        let mut model = Model::random(&mut random);
        let original = rules(&model.text());
        random.shuffle(&mut model.rules);
        let reordered = rules(&policy(&model.text()).document().to_string());
        for target in (0..TARGETS).map(|_| random_target(&mut random)) {
            assert_eq!(
                original.decide(&target, now()),
                reordered.decide(&target, now()),
                "{}",
                model.text()
            );
        }
    }
}

#[test]
fn the_kernel_never_admits_less_than_the_decision() {
    let mut checked = 0;
    for mut random in seeds(600) {
        let (.., rules) = random_rules(&mut random);
        let plan = rules.kernel_plan(now());
        assert_disjoint(&plan.admit);
        assert_disjoint(&plan.refuse);
        for target in (0..TARGETS).map(|_| random_target(&mut random)) {
            let (Ok(_), Some(at), Some((protocol, port))) = (
                rules.decide(&target, now()),
                target.destination(),
                target.port(),
            ) else {
                continue;
            };
            let has = |own: &Protocol, ports: &RangeInclusive<u16>| {
                *own == protocol && ports.contains(&port)
            };
            let lists = |entries: &[Entry]| {
                entries
                    .iter()
                    .any(|(range, own, ports)| range.contains(&at.ip) && has(own, ports))
            };
            let mut by_name = target
                .name()
                .into_iter()
                .flat_map(|name| rules.ports_for(name, now()));
            let admitted = lists(&plan.admit) || by_name.any(|(own, ports)| has(&own, &ports));
            assert!(
                admitted && !lists(&plan.refuse),
                "{target:?}\n{}",
                rules.summary(now())
            );
            assert!(
                target
                    .name()
                    .is_none_or(|name| rules.decide_answer(name, at, now()).is_ok()),
                "{target:?}"
            );
            checked += 1;
        }
    }
    assert!(checked > 5000);
}

type Entry = (IpNet, Protocol, RangeInclusive<u16>);

fn assert_disjoint(entries: &[Entry]) {
    for (index, a) in entries.iter().enumerate() {
        for b in entries[..index].iter().filter(|b| a.1 == b.1) {
            let share_ports = a.2.start() <= b.2.end() && b.2.start() <= a.2.end();
            assert!(
                !(share_ports && (a.0.contains(&b.0) || b.0.contains(&a.0))),
                "{a:?} overlaps {b:?}"
            );
        }
    }
}

#[test]
fn a_rule_reported_as_adding_nothing_can_be_deleted() {
    let mut checked = 0;
    for mut random in seeds(300) {
        let original = rules(&Model::random(&mut random).text());
        let document = original.policy().document();
        let entries = ["allow", "deny"].into_iter().flat_map(|key| {
            let list = document[key].as_array().into_iter().flatten();
            [format!("{key}:")]
                .into_iter()
                .chain(list.map(|rule| format!("- {rule}")))
        });
        let mut lines: Vec<_> = entries.collect();
        lines.push(format!("default: {}", document["default"]));
        let whole = rules(&lines.join("\n"));
        let warnings = whole.policy().warnings_at(now());
        for warning in warnings.iter().filter(|each| {
            each.kind == WarningKind::Shadowed && each.message.contains("adds nothing")
        }) {
            lines[warning.origin.position.line - 1].clear();
            checked += 1;
        }
        let pruned = rules(&lines.join("\n"));
        for target in (0..TARGETS).map(|_| random_target(&mut random)) {
            let passes = |rules: &Rules| rules.decide(&target, now()).is_ok();
            assert_eq!(
                passes(&whole),
                passes(&pruned),
                "{target:?}\n{document}\n{warnings:#?}"
            );
        }
    }
    assert!(checked > 100);
}

#[test]
fn a_diff_reports_every_direction_in_which_a_sampled_verdict_moves() {
    let mut checked = 0;
    for mut random in seeds(200) {
        let model = Model::random(&mut random);
        let edited = model.edited(&mut random);
        let (old, new) = (rules(&model.text()), rules(&edited.text()));
        let diff = diff(&old, &new, now());
        for target in (0..TARGETS).map(|_| random_target(&mut random)) {
            // The diff takes names and addresses one at a time, and requests in place of their connection.
            if target.port().is_none()
                || (target.name().is_some() && target.destination().is_some())
            {
                continue;
            }
            let effect =
                match [&old, &new].map(|rules| explain_target(rules, &target, now()).allowed) {
                    [false, true] => Effect::Opens,
                    [true, false] => Effect::Closes,
                    _ => continue,
                };
            let is_read = |rules: &Rules| {
                rules
                    .decide(&target, now())
                    .is_ok_and(|permit| permit.needs_inspection())
            };
            if matches!(target, Target::Connection { .. }) && (is_read(&old) || is_read(&new)) {
                continue;
            }
            assert!(
                diff.traffic.iter().any(|change| change.effect == effect),
                "{target:?}\n{}\n{diff}",
                model.text()
            );
            checked += 1;
        }
    }
    assert!(checked > 50, "{checked}");
}

#[test]
fn a_learned_policy_admits_all_that_was_observed() {
    let observing = rules("mode: observe");
    for mut random in seeds(200) {
        let targets = (0..random.usize(1..60)).map(|_| random_target(&mut random));
        let passed: Vec<_> = targets
            .filter(|target| target.port().is_some() && observing.decide(target, now()).is_ok())
            .collect();
        let record = |target: &Target| {
            let layer = match target {
                Target::Request { .. } => Layer::Http,
                Target::Connection {
                    name: Some((_, NameSource::Sni)),
                    ..
                } => Layer::Tls,
                _ => Layer::Tcp,
            };
            Record::of("sb", layer, target, &observing.decide(target, now()))
        };
        let text = learn(&passed.iter().map(record).collect::<Vec<_>>());
        let learned = rules(&text);
        for target in &passed {
            assert!(
                explain_target(&learned, target, now()).allowed,
                "{target:?}\n{text}"
            );
        }
    }
}
