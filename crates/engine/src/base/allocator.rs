//! The names of the sources of memory that an engine can allocate from.

use std::fmt;

/// A source of zeroed memory, faulted in, with huge pages where the kernel has them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Allocator {
    /// Anonymous shared memory. Peers on this host map it read-only, which is the fastest way to copy from it.
    #[default]
    Memfd,
    /// Private anonymous memory.
    Mmap,
    /// A System V segment, marked for removal at once so that it cannot outlive the process.
    Sysv,
    /// Memory that UCX allocates and registers. The `ucx` rail uses that registration, and other rails make their own.
    Ucx,
}

impl Allocator {
    fn name(self) -> &'static str {
        match self {
            Self::Memfd => "memfd",
            Self::Mmap => "mmap",
            Self::Sysv => "sysv",
            Self::Ucx => "ucx",
        }
    }
}

impl fmt::Display for Allocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl std::str::FromStr for Allocator {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = [Self::Memfd, Self::Mmap, Self::Sysv, Self::Ucx]
            .into_iter()
            .find(|it| it.name().eq_ignore_ascii_case(text));
        known.ok_or_else(|| format!("{text:?} is not an allocator; the allocators are memfd, mmap, sysv and ucx"))
    }
}
