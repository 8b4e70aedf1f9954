//! The `polyrail` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(polyrail_cli::run(std::env::args_os(), &polyrail_cli::Launcher::default()))
}
