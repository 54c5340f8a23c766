//! Runs the target named in `FUZZ_TARGET` under libFuzzer. `tools/fuzz` builds and starts it.

#![no_main]

use std::sync::LazyLock;

use postern_fuzz::{Target, targets};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET is set");
    let target = targets().into_iter().find(|target| target.name == name);
    target.expect("FUZZ_TARGET names a target")
});

libfuzzer_sys::fuzz_target!(
    init: for (index, seed) in TARGET.seeds.iter().enumerate() {
        std::fs::write(format!("corpus/seed-{index}"), seed).expect("there is a folder `corpus`");
    },
    |bytes: &[u8]| (TARGET.run)(bytes)
);
