//! How loading a policy and deciding under it scale with its size.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::net::Ipv6Addr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Result, ensure};
use chrono::Utc;
use postern_netpolicy::{Policy, Rules, Target};

const SIZES: [usize; 4] = [10, 1_000, 10_000, 100_000];
const ROUNDS: usize = 9;
/// Decisions per pass. The cold pass draws each from all of a policy's rules, so that nearly every
/// one waits for main memory.
const TARGETS: usize = 20_000;
/// The warm pass goes round this many of them, as traffic does.
const WARM_TARGETS: usize = 1_000;

/// A way to write rules, and targets that rule `index` allows.
struct Shape {
    name: &'static str,
    rule: fn(usize) -> String,
    target: fn(usize) -> String,
}

const SHAPES: [Shape; 4] = [
    Shape {
        name: "names",
        rule: |index| format!("h{index:06}.example.test"),
        target: |index| format!("h{index:06}.example.test:443"),
    },
    Shape {
        name: "wildcards",
        rule: |index| format!("'*.d{index:06}.example.test'"),
        target: |index| format!("a.b.d{index:06}.example.test:443"),
    },
    Shape {
        name: "ranges",
        rule: |index| format!("'{}/64'", network(index)),
        target: |index| format!("[{}]:443", network(index)),
    },
    Shape {
        name: "paths",
        rule: |index| format!("{{host: api.example.test, paths: ['/v1/r{index:06}/**']}}"),
        target: |index| format!("GET https://api.example.test/v1/r{index:06}/items"),
    },
];

fn network(index: usize) -> Ipv6Addr {
    Ipv6Addr::from_bits(0x2001_0db8 << 96 | (index as u128) << 64)
}

fn main() -> Result<()> {
    println!(
        "shape        rules  load µs/rule  kept B/rule  peak B/rule   cold ns  vs 10   warm ns  vs 10"
    );
    for shape in SHAPES {
        let cases = SIZES.map(|size| Case::new(&shape, size));
        let mut cases = cases.into_iter().collect::<Result<Vec<_>>>()?;
        // Interleaved, so that a busy moment does not fall on one size alone.
        for _ in 0..ROUNDS {
            cases.iter_mut().try_for_each(Case::measure)?;
        }
        let medians = |case: &Case| case.decisions.each_ref().map(|pass| median(pass));
        let smallest = medians(&cases[0]);
        for (size, case) in SIZES.into_iter().zip(&cases) {
            let [cold, warm] = medians(case);
            println!(
                "{:10} {size:7} {:13.2} {:12} {:12} {cold:9.0} {:6.2} {warm:9.0} {:6.2}",
                shape.name,
                median(&case.loads) / size as f64,
                case.kept / size,
                case.peak / size,
                cold / smallest[0],
                warm / smallest[1],
            );
        }
    }
    Ok(())
}

#[derive(Default)]
struct Case {
    text: String,
    targets: Vec<Target>,
    loads: Vec<f64>,
    /// Cold, then warm.
    decisions: [Vec<f64>; 2],
    kept: usize,
    peak: usize,
}

impl Case {
    fn new(shape: &Shape, size: usize) -> Result<Case> {
        let rules = (0..size).map(|index| format!("  - {}\n", (shape.rule)(index)));
        let mut random = fastrand::Rng::with_seed(1);
        let targets = (0..TARGETS).map(|_| (shape.target)(random.usize(..size)).parse());
        Ok(Case {
            text: format!("allow:\n{}", rules.collect::<String>()),
            targets: targets.collect::<Result<_, _>>()?,
            ..Case::default()
        })
    }

    fn measure(&mut self) -> Result<()> {
        let before = IN_USE.load(Relaxed);
        PEAK.store(before, Relaxed);
        let began = Instant::now();
        let rules = Rules::from(Policy::parse("bench", self.text.as_bytes())?);
        let loading = began.elapsed();
        self.kept = IN_USE.load(Relaxed) - before;
        self.peak = PEAK.load(Relaxed) - before;
        self.loads.push(loading.as_secs_f64() * 1e6);

        for (pass, distinct) in self.decisions.iter_mut().zip([TARGETS, WARM_TARGETS]) {
            let mut targets = self.targets[..distinct].iter().cycle().take(TARGETS);
            let (now, began) = (Utc::now(), Instant::now());
            let is_allowed = |target| black_box(rules.decide(target, now)).is_ok();
            ensure!(targets.all(is_allowed), "a target was denied");
            pass.push(began.elapsed().as_secs_f64() * 1e9 / TARGETS as f64);
        }
        Ok(())
    }
}

fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged. Only one thread allocates, so
// plain loads and stores count correctly, and cost a decision less than locked additions would.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let in_use = IN_USE.load(Relaxed) + layout.size();
        IN_USE.store(in_use, Relaxed);
        PEAK.store(PEAK.load(Relaxed).max(in_use), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        IN_USE.store(IN_USE.load(Relaxed) - layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}
