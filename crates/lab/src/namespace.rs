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

    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let namespace = self.0.clone();
        let enter = move || {
            // SAFETY: the strings are static and terminated, and the closure keeps the descriptor open.
            unsafe {
                check(libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET))?;
                // /sys shows the interfaces of whoever mounted it, so the child needs its own.
                check(libc::unshare(libc::CLONE_NEWNS))?;
                check(libc::mount(null(), c"/".as_ptr(), null(), libc::MS_SLAVE | libc::MS_REC, null()))?;
                libc::umount2(c"/sys".as_ptr(), libc::MNT_DETACH);
                check(libc::mount(c"sysfs".as_ptr(), c"/sys".as_ptr(), c"sysfs".as_ptr(), libc::MS_RDONLY, null()))?;
            }
            die_with_parent()
        };
        let mut command = Command::new(program);
        // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(enter) };
        command
    }

    pub(crate) fn try_shell(&self, script: &str) -> Result<String, String> {
        let output = self.command("sh").args(["-ec", script]).output().map_err(|error| error.to_string())?;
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
