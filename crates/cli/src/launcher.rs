//! The program that hosts the command.

use std::ffi::OsString;

/// What the command needs to know about the program that hosts it.
#[derive(Clone, Debug, Default)]
pub struct Launcher {
    /// The program and leading arguments that start this command again. Empty: the running executable.
    pub restart: Vec<OsString>,
    /// Name and summary of each subcommand that the host handles before calling [`run`](crate::run), for `--help` to list.
    pub extra_commands: Vec<(&'static str, &'static str)>,
}
