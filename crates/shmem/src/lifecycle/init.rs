//! `shmem_init`.

use std::io;

use polyrail::internal::lock;

use super::flusher::Flusher;
use super::state::{STATE, State};
use super::{exit, fork};
use crate::call::CallSite;
use crate::job::{Job, fail_uninitialized};
use crate::launcher::{self, Launcher};
use crate::process::buffer_output_by_lines;
use crate::startup::{self, Exchanges};

pub fn init(call: CallSite) {
    // The linker takes from a static library only the objects that something refers to.
    std::hint::black_box((&fork::ON_LOAD, &exit::ON_UNLOAD));

    if launcher::is_forked_child() {
        fail_uninitialized(call);
    }
    let mut state = lock(&STATE);
    state.depth += 1;
    if state.depth > 1 {
        return;
    }
    state.generation += 1;
    match start_job(&mut state) {
        Ok(job) => job.barrier_all(call),
        Err(error) => call.fail(format_args!("{error}")),
    }
    if state.generation == 1 {
        // After those of the libraries that the job has loaded, so as to run before them.
        exit::register_handler();
    }
}

fn start_job(state: &mut State) -> io::Result<&'static Job> {
    polyrail::init_logging();
    // Before the launcher's library starts a thread. A failure waits for the launcher, which can then end every PE.
    let prepared = startup::prepare();
    let launcher = connect_once()?;
    let prepared = prepared?;
    launcher.join()?;
    let job = startup::create_job(prepared, &Exchanges { launcher, generation: state.generation })?;
    state.flusher = Some(Flusher::start(&job.local, &job.contexts)?);
    Ok(job)
}

fn connect_once() -> io::Result<&'static dyn Launcher> {
    if let Some(launcher) = launcher::current() {
        return Ok(launcher);
    }
    let launcher = launcher::connect()?;
    let (_, pes) = launcher.position();
    if pes > 1 {
        buffer_output_by_lines();
    }
    Ok(launcher)
}
