//! `shmem_finalize`: the orderly end of a job, in which every PE takes part.

use polyrail::internal::lock;

use super::global_exit::is_ending_the_job;
use super::state::{STATE, State};
use crate::call::CallSite;
use crate::collective::{self, Group};
use crate::job::Job;
use crate::launcher;
use crate::process::FLUSH_TIMEOUT;
use crate::startup::Exchanges;
use crate::transport::FINALIZE_TAG;

/// Does nothing without a job, since the program's exit handlers call it whatever has happened.
pub fn finalize(call: CallSite) {
    let Some(job) = Job::current() else { return };
    if is_ending_the_job() {
        return;
    }
    let mut state = lock(&STATE);
    state.depth -= 1;
    if state.depth > 0 {
        job.barrier_all(call);
    } else {
        close_job(call, &mut state);
    }
}

/// Waits for the other PEs, and frees the current job.
pub fn close_job(call: CallSite, state: &mut State) {
    let job = Job::of(call);
    let local = &job.local;
    job.contexts.for_each(|context| context.quiet(local));
    let everyone = Group::new(local, FINALIZE_TAG, job.teams.world.group.members.clone());
    collective::sync(&job.messenger(call), &everyone);
    job.contexts.internal.quiet(local);

    let launcher = launcher::current().expect("a job has a launcher");
    // Our engine must stay until every far PE has had its last acknowledgement from it.
    if local.has_far {
        local.network.engine.stop_serving();
        let exchanges = Exchanges { launcher, generation: state.generation };
        // An MPI library in this process may have disconnected from the launcher. The PEs are then given time instead.
        if exchanges.barrier("end").is_err() {
            std::thread::sleep(FLUSH_TIMEOUT);
        }
    }
    if let Some(flusher) = state.flusher.take() {
        flusher.stop();
    }
    local.network.engine.close();
    // SAFETY: it came from a box, our threads have stopped, and the program may make no further call.
    drop(unsafe { Box::from_raw(Job::take_current()) });
    launcher.leave();
}
