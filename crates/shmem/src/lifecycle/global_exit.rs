//! One PE's ending of the whole job, by `shmem_global_exit` or by exiting with a failure.
//!
//! It tells every PE, each of which flushes its output and says so. Then it has the launcher kill them all.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::job::Job;
use crate::launcher;
use crate::process::{FLUSH_TIMEOUT, await_kill, flush_output};
use crate::transport::{GlobalExit, LocalPe, Record};

static IS_ENDING_THE_JOB: AtomicBool = AtomicBool::new(false);

/// Whether this PE has announced a global exit.
pub fn is_ending_the_job() -> bool {
    IS_ENDING_THE_JOB.load(SeqCst)
}

/// `shmem_global_exit`. The library's exit handler goes on with [`kill_job`].
pub fn global_exit(status: i32) -> ! {
    if let Some(job) = Job::current() {
        announce(&job.local, status);
    }
    std::process::exit(status)
}

/// Tells every PE that this one is ending the job. Of several threads that get here, only the first returns.
pub fn announce(local: &LocalPe, status: i32) {
    if IS_ENDING_THE_JOB.swap(true, SeqCst) {
        await_kill(status);
    }
    let exit = GlobalExit { by: local.me, status };
    for pe in 0..local.pes {
        let page = if pe == local.me { Some(&local.control) } else { local.mailboxes[pe].control() };
        match page {
            Some(page) => page.header().set_global_exit(exit),
            None => local.network.send_best_effort(pe, Record::GlobalExit(exit)),
        }
    }
}

/// Gives the other PEs time to flush their output, and then has the launcher kill them.
pub fn kill_job(local: &LocalPe, status: i32) {
    flush_output();
    let since = Instant::now();
    local.network.engine.stop_serving();
    let header = local.control.header();
    // PEs reply only to the first that they hear from. If that was another, all that we can do is to wait.
    let is_first = header.global_exit().is_some_and(|exit| exit.by == local.me);
    let all_have_flushed = || is_first && header.outputs_flushed.load(SeqCst) >= local.pes as u64 - 1;
    while !all_have_flushed() && since.elapsed() < FLUSH_TIMEOUT {
        std::thread::sleep(Duration::from_micros(200));
    }
    if let Some(launcher) = launcher::current() {
        launcher.abort(status);
    }
}

/// Does this PE's part once it has heard that a PE, perhaps itself, is ending the job.
pub fn respond(local: &LocalPe, exit: GlobalExit) -> ! {
    if exit.by != local.me {
        flush_output();
        match local.mailboxes[exit.by].control() {
            Some(page) => {
                page.header().outputs_flushed.fetch_add(1, SeqCst);
            }
            None => local.network.send_best_effort(exit.by, Record::OutputFlushed),
        }
    }
    await_kill(exit.status)
}
