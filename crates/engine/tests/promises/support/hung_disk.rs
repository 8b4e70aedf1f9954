//! A stand-in for a disk that hangs. This program's own `pread` and `pwrite` take the place of the C library's, and
//! hold back the calls on one file.

use std::ffi::{c_int, c_long, c_void};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

/// The file's inode, or zero.
static INODE: AtomicU64 = AtomicU64::new(0);
static CATCHES_NEW_CALLS: AtomicBool = AtomicBool::new(false);
static CAUGHT: AtomicUsize = AtomicUsize::new(0);
static DELAY_MILLIS: AtomicU64 = AtomicU64::new(0);

/// While it lives, calls on its file hang before they do anything. A process has one at a time.
pub struct HungDisk(());

impl HungDisk {
    pub fn under(file: &File) -> Self {
        Self::slow(file, Duration::from_secs(3600))
    }

    /// Each call hangs only for this long.
    pub fn slow(file: &File, delay: Duration) -> Self {
        DELAY_MILLIS.store(delay.as_millis() as u64, SeqCst);
        CATCHES_NEW_CALLS.store(true, SeqCst);
        INODE.store(file.metadata().unwrap().ino(), SeqCst);
        Self(())
    }

    /// How many calls hang now.
    pub fn caught(&self) -> usize {
        CAUGHT.load(SeqCst)
    }

    /// Lets later calls overtake those that hang.
    pub fn let_new_calls_pass(&self) {
        CATCHES_NEW_CALLS.store(false, SeqCst);
    }
}

impl Drop for HungDisk {
    fn drop(&mut self) {
        INODE.store(0, SeqCst);
        while self.caught() > 0 {
            std::thread::yield_now();
        }
    }
}

fn hang_if_on_the_disk(descriptor: c_int) {
    let inode = INODE.load(SeqCst);
    if inode == 0 || !CATCHES_NEW_CALLS.load(SeqCst) {
        return;
    }
    if std::fs::metadata(format!("/proc/self/fd/{descriptor}")).is_ok_and(|file| file.ino() == inode) {
        CAUGHT.fetch_add(1, SeqCst);
        for _ in (0..DELAY_MILLIS.load(SeqCst) / 10).take_while(|_| INODE.load(SeqCst) == inode) {
            std::thread::sleep(Duration::from_millis(10));
        }
        CAUGHT.fetch_sub(1, SeqCst);
    }
}

macro_rules! replace {
    ($($name:ident($count:ty) = $number:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(descriptor: c_int, memory: *mut c_void, count: $count, offset: c_long) -> c_long {
            hang_if_on_the_disk(descriptor);
            // SAFETY: the caller's arguments go to the system call that it asked for. The vector calls take the
            // offset's high half too, which is zero on a 64-bit machine.
            unsafe { libc::syscall($number, descriptor as c_long, memory, count as c_long, offset, 0 as c_long) }
        }
    )*};
}

replace! {
    pread(usize) = libc::SYS_pread64;
    pwrite(usize) = libc::SYS_pwrite64;
    preadv(c_int) = libc::SYS_preadv;
    pwritev(c_int) = libc::SYS_pwritev;
}
