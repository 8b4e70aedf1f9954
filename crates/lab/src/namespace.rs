//! One anonymous network namespace.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::null;
use std::sync::Arc;

use crate::process::{check, die_with_parent};

#[derive(Clone)]
pub(crate) struct Namespace(Arc<File>);

impl Namespace {
    pub(crate) fn new() -> io::Result<Namespace> {
        let make = || {
            // SAFETY: no pointers; this moves only the calling thread, which ends at once.
            check(unsafe { libc::unshare(libc::CLONE_NEWNET) })?;
            File::open("/proc/thread-self/ns/net")
        };
        Ok(Namespace(Arc::new(std::thread::spawn(make).join().expect("it does not panic")?)))
    }

    /// What `ip` takes after the word `netns`.
    pub(crate) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// Moves the calling thread here. It only makes system calls.
    pub(crate) fn enter(&self) -> io::Result<()> {
        // SAFETY: the strings are static and terminated, and the descriptor is open.
        unsafe {
            check(libc::setns(self.0.as_raw_fd(), libc::CLONE_NEWNET))?;
            // /sys shows the interfaces of whoever mounted it, so we need our own.
            check(libc::unshare(libc::CLONE_NEWNS))?;
            check(libc::mount(null(), c"/".as_ptr(), null(), libc::MS_SLAVE | libc::MS_REC, null()))?;
            libc::umount2(c"/sys".as_ptr(), libc::MNT_DETACH);
            check(libc::mount(c"sysfs".as_ptr(), c"/sys".as_ptr(), c"sysfs".as_ptr(), libc::MS_RDONLY, null()))
        }
    }

    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let namespace = self.clone();
        let mut command = Command::new(program);
        // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || namespace.enter().and_then(|()| die_with_parent())) };
        command
    }

    pub(crate) fn try_shell(&self, script: &str) -> Result<String, String> {
        // Entering from a thread avoids a full fork, which would stall a caller that is being measured.
        let run = || self.enter().and_then(|()| Command::new("sh").args(["-ec", script]).output());
        let output = std::thread::scope(|scope| scope.spawn(run).join().expect("it does not panic"));
        let output = output.map_err(|error| error.to_string())?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).trim().to_owned());
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    #[track_caller]
    pub(crate) fn shell(&self, script: &str) -> String {
        match self.try_shell(script) {
            Ok(output) => output,
            Err(error) => panic!("`{script}` failed: {error}"),
        }
    }
}
