//! The `async-ccl` program. It uses the library through its public API only.

mod bench;
mod check;
mod launch;
mod placement;
mod run;
mod switch;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// Starts, checks and measures jobs that use the async-ccl library.
#[derive(Debug, Parser)]
#[command(name = "async-ccl", version)]
enum Command {
    Run(run::Args),
    Bench(bench::Args),
    Check(check::Args),
    #[command(hide = true)]
    Probe(placement::Probe),
    Switch(switch::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Check(args) => check::main(args),
        Command::Probe(probe) => probe.main(),
        Command::Switch(args) => switch::main(args),
    };
    outcome.unwrap_or_else(|error| {
        // There is nowhere left to report a failure to report.
        let _ = writeln!(io::stderr(), "async-ccl: {error:#}");
        ExitCode::FAILURE
    })
}
