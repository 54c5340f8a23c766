//! The `postern` binary: the command line, and the wiring of the gateway.

mod allocator;
mod cli;
mod confine;
mod exit;
mod gateway;
mod git;
mod home;
mod rootless;
mod terminal;
mod units;
mod way;

use std::process::ExitCode;

fn main() -> ExitCode {
    let first_argument = std::env::args_os().nth(1);
    if first_argument.is_some_and(|it| it == postern_vmm_worker::WORKER_ARGUMENT) {
        postern_vmm_worker::worker_main();
    }
    cli::main()
}
