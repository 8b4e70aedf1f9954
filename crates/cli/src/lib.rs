//! The `polyrail` command as a library, so that the binary and the Python entry point run the same code.

use std::ffi::OsString;

/// What the command needs to know about the program that hosts it.
#[derive(Clone, Debug, Default)]
pub struct Launcher {
    /// The program and leading arguments that start this command again. Empty: the running executable.
    pub restart: Vec<OsString>,
    /// Name and summary of each subcommand that the host handles before calling [`run`], for `--help` to list.
    pub extra_commands: Vec<(&'static str, &'static str)>,
}

/// Runs the command and returns its exit status. `args` begins with the program's name.
pub fn run(args: impl IntoIterator<Item = OsString>, launcher: &Launcher) -> u8 {
    let extras = launcher.extra_commands.iter().map(|&(name, about)| clap::Command::new(name).about(about));
    let command = clap::Command::new("polyrail").version(env!("CARGO_PKG_VERSION")).arg_required_else_help(true);
    match command.subcommands(extras).try_get_matches_from(args) {
        Ok(_) => 0,
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() { 2 } else { 0 }
        }
    }
}
