//! The command line.

use std::ffi::OsString;

pub const USAGE: &str = "\
Usage: oshrun [-np N] [-x NAME=VALUE]... [--bind-to none] PROGRAM [ARGUMENT]...

Runs N copies of an OpenSHMEM program on this machine. Across machines, use mpirun, mpiexec or srun.

  -np N, -n N      How many PEs to start (default: one for each core)
  -x NAME=VALUE    Set a variable for them; they inherit all others
  --bind-to none   Let each use every core, instead of an equal share of them
  -h, --help       Print this
  -V, --version    Print the version";

pub struct Options {
    pub pes: usize,
    pub binds: bool,
    pub variables: Vec<(String, String)>,
    pub program: OsString,
    pub arguments: Vec<OsString>,
}

pub enum Request {
    Run(Options),
    Print(&'static str),
}

pub fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Request, String> {
    let (mut pes, mut variables) = (std::thread::available_parallelism().map_or(1, usize::from), Vec::new());
    let mut binds = true;
    let program = loop {
        let word = words.next().ok_or("name a program to run")?;
        let mut value = || words.next().and_then(|it| it.into_string().ok()).ok_or(format!("{word:?} needs a value"));
        match word.to_str().unwrap_or_default() {
            "-np" | "--np" | "-n" | "--n" => {
                let text = value()?;
                let count = text.parse().ok().filter(|count| (1..=1 << 16).contains(count));
                pes = count.ok_or(format!("{text:?} is not a number of PEs from 1 to 65536"))?;
            }
            "-x" => variables.extend(value()?.split_once('=').map(|(name, text)| (name.to_owned(), text.to_owned()))),
            "--bind-to" | "-bind-to" => match &*value()? {
                choice @ ("none" | "core") => binds = choice == "core",
                other => return Err(format!("--bind-to takes none or core, not {other:?}")),
            },
            // Scripts written for Open MPI ask for what is always allowed here.
            "--oversubscribe" | "-oversubscribe" | "--allow-run-as-root" => {}
            "-h" | "--help" => return Ok(Request::Print(USAGE)),
            "-V" | "--version" => return Ok(Request::Print(concat!("oshrun (Polyrail) ", env!("CARGO_PKG_VERSION")))),
            "--" => break words.next().ok_or("name a program to run")?,
            option if option.starts_with('-') => return Err(format!("{option:?} is not an option")),
            _ => break word,
        }
    };
    Ok(Request::Run(Options { pes, binds, variables, program, arguments: words.collect() }))
}
