//! Real VMs on both workers. Needs root, QEMU and the base image.
//!
//! This binary has three parts to play: the tests, the workers that they launch, and process 1 of
//! the guests. So it has its own `main`.

mod container;
mod fixture;
mod guest;
mod hosts;
mod inside;
mod intel;
mod jail;
mod kernels;
mod life;
mod precopy;

use anyhow::{Result, ensure};
use libtest_mimic::{Arguments, Trial};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use postern_harness::lab;
use postern_vmm_worker::{WORKER_ARGUMENT, WorkerKind, choose, worker_main};

fn main() -> Result<()> {
    if std::env::args().nth(1).as_deref() == Some(WORKER_ARGUMENT) {
        worker_main();
    }
    if std::env::args().next().as_deref() == Some("/init") {
        return guest::init();
    }

    // What the tests mount vanishes with this process.
    unshare(CloneFlags::CLONE_NEWNS).expect("the tests run as root");
    let (none, private) = (None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE);
    mount(none, "/", none, private, none)?;

    let trial = |name, test: fn() -> Result<()>| {
        Trial::test(name, move || {
            Ok(test().map_err(|error| format!("{error:?}"))?)
        })
    };
    if std::env::args().nth(1).as_deref() == Some(container::ARGUMENT) {
        return container::starts_a_vm_with_its_limits();
    }
    if let [_, argument, kept] = &Vec::from_iter(std::env::args())[..]
        && argument == kernels::ARGUMENT
    {
        return kernels::go_on(kept.as_ref());
    }
    let trials = vec![
        trial("emulated", || life::run(WorkerKind::Emulated)),
        trial("kvm", on_kvm).with_ignored_flag(true),
        trial("memory_resumes_under_another_kernel", kernels::run).with_ignored_flag(true),
        trial(intel::NAME, intel::run).with_ignored_flag(true),
        trial("bad_launches_are_refused", life::bad_launches_are_refused),
        trial("auto_matches_the_host", auto_matches_the_host),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

fn on_kvm() -> Result<()> {
    if lab::is_inside() {
        ensure!(choose(None)?.kind == WorkerKind::Kvm);
        container::run()?;
        return life::run(WorkerKind::Kvm);
    }
    let arguments = ["--ignored", "--exact", "kvm"];
    let output = lab::run(std::env::current_exe()?, &arguments, &[], &[])?;
    ensure!(output.status.success(), "the test failed in the lab");
    ensure!(String::from_utf8(output.stdout)?.contains("1 passed"));
    Ok(())
}

fn auto_matches_the_host() -> Result<()> {
    let cpu = std::fs::read_to_string("/proc/cpuinfo")?;
    let in_hardware = cpu
        .split_whitespace()
        .any(|flag| matches!(flag, "vmx" | "svm"));
    let choice = choose(None)?;
    println!("{}: {}", choice.kind, choice.reason);
    if !in_hardware {
        ensure!(choice.kind == WorkerKind::Emulated && choice.reason.contains("AMD-V"));
    }
    ensure!(choose(Some(WorkerKind::Kvm)).is_ok() == (choice.kind == WorkerKind::Kvm));
    Ok(())
}
