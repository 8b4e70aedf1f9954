//! The thread that looks after a PE while the program computes.
//!
//! It sends what contexts have held back, notices transfers that fail with nobody waiting, and obeys the end of the job.

use std::io;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use polyrail::internal::without_signals;

use crate::job::Job;
use crate::{life, lock};

/// The longest that a small operation is held back.
const BUSY_ROUND: Duration = Duration::from_millis(1);
const IDLE_ROUND: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Steward {
    is_alert: AtomicBool,
    is_dismissed: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Steward {
    pub fn start(job: &'static Job) -> io::Result<()> {
        let builder = std::thread::Builder::new().name("polyrail-shmem".to_owned());
        *lock(&job.steward.thread) = Some(without_signals(|| builder.spawn(|| Self::run(job)))?);
        Ok(())
    }

    /// A context has work in hand. Call it under that context's lock.
    #[inline]
    pub fn alert(job: &Job) {
        if !job.steward.is_alert.load(Relaxed) && !job.steward.is_alert.swap(true, SeqCst) {
            job.control.header().ring_bell();
        }
    }

    pub fn dismiss(job: &Job) {
        job.steward.is_dismissed.store(true, SeqCst);
        job.control.header().ring_bell();
        lock(&job.steward.thread).take().map(JoinHandle::join);
    }

    fn run(job: &Job) {
        let (steward, header) = (&job.steward, job.control.header());
        let tend = || {
            let mut in_use = false;
            job.for_each_context(|context| in_use |= context.tend(job));
            in_use
        };
        loop {
            let times_rung = header.times_rung();
            if steward.is_dismissed.load(SeqCst) {
                return;
            } else if let Some((by, status)) = header.ending() {
                life::obey_end(job, by, status);
            } else if !steward.is_alert.load(SeqCst) {
                header.await_bell(times_rung, IDLE_ROUND);
                life::check_launcher();
                continue;
            }
            header.await_bell(times_rung, BUSY_ROUND);
            // The second look finds work that was added while we still seemed alert.
            if !tend() && steward.is_alert.swap(false, SeqCst) && tend() {
                steward.is_alert.store(true, SeqCst);
            }
        }
    }
}
