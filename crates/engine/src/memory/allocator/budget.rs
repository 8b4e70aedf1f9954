//! Whether this process can have the memory that it asks for.
//!
//! The kernel charges a page only when it is touched, and kills the process if it then does not fit. So allocations
//! are checked here, against the machine's memory and against what each control group has left.

use std::io;
use std::sync::Once;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::control_group::Group;
use crate::base::fork::Origin;

/// A check reads several files, so small allocations share one for each this many bytes.
const CHECKED_EVERY: u64 = 1 << 20;

/// The bytes of all of this process's reservations, and those among them that the kernel has not charged yet.
static RESERVED: AtomicU64 = AtomicU64::new(0);
static UNTOUCHED: AtomicU64 = AtomicU64::new(0);
static UNCHECKED: AtomicU64 = AtomicU64::new(0);

/// A forked child inherits none of the allocations. This is safe between fork and exec.
extern "C" fn forget_reservations() {
    RESERVED.store(0, SeqCst);
    UNTOUCHED.store(0, SeqCst);
}

/// Counts one allocation for as long as it lives.
pub(super) struct Reservation {
    len: u64,
    untouched: u64,
    origin: Origin,
}

impl Reservation {
    pub fn new(len: usize) -> io::Result<Self> {
        let len = len as u64;
        static HANDLER: Once = Once::new();
        // SAFETY: the handler only stores to atomics, which is safe between fork and exec.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forget_reservations)) });
        check_machine(RESERVED.load(SeqCst).saturating_add(len))?;
        // Counted before the check, so that of two threads at least one sees both.
        RESERVED.fetch_add(len, SeqCst);
        UNTOUCHED.fetch_add(len, SeqCst);
        let reservation = Self { len, untouched: len, origin: Origin::here() };
        if UNCHECKED.fetch_add(len, SeqCst) + len >= CHECKED_EVERY {
            check_control_groups()?;
            UNCHECKED.store(0, SeqCst);
        }
        Ok(reservation)
    }

    /// These many more of its bytes are in use. It fails if the rest no longer fits, as when another process of the
    /// group has been allocating too.
    pub fn touched(&mut self, bytes: usize) -> io::Result<()> {
        let bytes = self.untouched.min(bytes as u64);
        self.untouched -= bytes;
        UNTOUCHED.fetch_sub(bytes, SeqCst);
        if self.untouched == 0 { Ok(()) } else { check_control_groups() }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.origin.is_here() {
            UNTOUCHED.fetch_sub(self.untouched, SeqCst);
            RESERVED.fetch_sub(self.len, SeqCst);
        }
    }
}

fn check_machine(wanted: u64) -> io::Result<()> {
    let info = rustix::system::sysinfo();
    let total = (info.totalram + info.totalswap).saturating_mul(info.mem_unit.into());
    if total == 0 || wanted <= total {
        return Ok(());
    }
    let message = format!("the machine has only {total} bytes of memory, and this process would hold {wanted}");
    Err(io::Error::new(io::ErrorKind::OutOfMemory, message))
}

fn check_control_groups() -> io::Result<()> {
    let untouched = UNTOUCHED.load(SeqCst);
    let touched = RESERVED.load(SeqCst).saturating_sub(untouched);
    for group in Group::of_this_process() {
        let (limit, usage) = (group.limit, group.usage());
        if usage.max(touched).saturating_add(untouched) <= limit {
            continue;
        }
        // The kernel's counts can lag, but what we have touched ourselves is certainly in use.
        let used = usage.saturating_sub(group.reclaimable()).max(touched);
        if used.saturating_add(untouched) > limit {
            let message = format!(
                "this container, job or service has only {limit} bytes of memory; {used} are in use, \
                 and this process's allocations need {untouched} more"
            );
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, message));
        }
    }
    Ok(())
}
