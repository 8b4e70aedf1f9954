//! The folder that a pull writes into.
//!
//! Every step goes by descriptor, one name at a time, and follows no symbolic link, so nothing lands outside it.
//! A file gets its name only once it is whole.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, mkdirat, openat, renameat, unlinkat};
use rustix::io::Errno;

use super::manifest::parent;
use crate::{rpc, text};

const FOLDER_FLAGS: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
const FILE_FLAGS: OFlags = OFlags::WRONLY.union(OFlags::CLOEXEC);

pub struct Output {
    root: Rc<OwnedFd>,
    /// Files come folder by folder, so the last one opened is kept.
    recent: (PathBuf, Rc<OwnedFd>),
    /// Naming an unnamed file goes through /proc.
    can_name_unnamed: bool,
}

impl Output {
    pub fn open(path: &Path) -> Result<Output> {
        let root = fs::create_dir_all(path).and_then(|()| Ok(openat(CWD, path, FOLDER_FLAGS, Mode::empty())?));
        let root = Rc::new(root.with_context(|| format!("cannot use {} as the output folder", text::path(path)))?);
        Ok(Output {
            recent: (PathBuf::new(), root.clone()),
            root,
            can_name_unnamed: Path::new("/proc/self/fd").is_dir(),
        })
    }

    /// A folder that exists is left as it is. A new one is always open to its owner, or it could not be filled.
    pub fn make_folder(&mut self, path: &Path, mode: u16) -> Result<()> {
        let above = self.folder(parent(path))?;
        match mkdirat(&above, last_name(path)?, Mode::from_raw_mode(mode.into()) | Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => self.folder(path).map(drop),
            Err(error) => Err(error.into()),
        }
    }

    pub fn begin_file(&mut self, path: &Path, mode: u16) -> Result<PartialFile> {
        let (folder, name) = (self.folder(parent(path))?, last_name(path)?.to_owned());
        let mode = Mode::from_raw_mode(mode.into());
        // An unnamed file vanishes even if we are killed. Some file systems, NFS among them, have none.
        if self.can_name_unnamed
            && let Ok(file) = openat(&folder, ".", FILE_FLAGS | OFlags::TMPFILE, mode)
        {
            return Ok(PartialFile { file: file.into(), folder, name, temporary: None });
        }
        let temporary = temporary_name();
        let file = openat(&folder, &temporary, FILE_FLAGS | OFlags::CREATE | OFlags::EXCL, mode)?;
        Ok(PartialFile { file: file.into(), folder, name, temporary: Some(temporary) })
    }

    fn folder(&mut self, path: &Path) -> Result<Rc<OwnedFd>> {
        let (mut folder, rest) = match path.strip_prefix(&self.recent.0) {
            Ok(rest) => (self.recent.1.clone(), rest),
            Err(_) => (self.root.clone(), path),
        };
        for name in rest {
            folder = match openat(&folder, name, FOLDER_FLAGS | OFlags::NOFOLLOW, Mode::empty()) {
                Err(Errno::NOTDIR | Errno::LOOP) => bail!("a file or symbolic link is where a folder should be"),
                outcome => Rc::new(outcome?),
            };
        }
        self.recent = (path.to_owned(), folder.clone());
        Ok(folder)
    }
}

fn last_name(path: &Path) -> Result<&OsStr> {
    path.file_name().context("it has no name")
}

fn temporary_name() -> String {
    format!(".polyrail-{:016x}.part", rpc::random())
}

/// Dropping it leaves nothing behind.
pub struct PartialFile {
    file: File,
    folder: Rc<OwnedFd>,
    name: OsString,
    temporary: Option<String>,
}

impl PartialFile {
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.file.write_all(bytes)?)
    }

    /// Gives the file its name, in one step that replaces any file or link of that name.
    pub fn finish(mut self) -> Result<()> {
        let temporary = match &self.temporary {
            Some(temporary) => {
                // A network file system reports a full disk only now.
                self.file.sync_data()?;
                temporary
            }
            None => match self.link_as(&self.name) {
                Err(Errno::EXIST) => {
                    // Otherwise a power failure could take the old file and leave an empty one.
                    self.file.sync_data()?;
                    let temporary = temporary_name();
                    self.link_as(temporary.as_ref())?;
                    self.temporary.insert(temporary)
                }
                outcome => return Ok(outcome?),
            },
        };
        renameat(&self.folder, temporary.as_str(), &self.folder, &self.name)?;
        self.temporary = None;
        Ok(())
    }

    fn link_as(&self, name: &OsStr) -> rustix::io::Result<()> {
        linkat(CWD, format!("/proc/self/fd/{}", self.file.as_raw_fd()), &self.folder, name, AtFlags::SYMLINK_FOLLOW)
    }
}

impl Drop for PartialFile {
    fn drop(&mut self) {
        if let Some(temporary) = &self.temporary {
            let _ = unlinkat(&self.folder, temporary, AtFlags::empty());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_replaces_the_old_one_only_when_finished_with_or_without_unnamed_files() {
        for can_name_unnamed in [true, false] {
            let folder = tempfile::tempdir().unwrap();
            let mut output = Output { can_name_unnamed, ..Output::open(folder.path()).unwrap() };
            let mut begin = |bytes: &[u8]| {
                let mut file = output.begin_file(Path::new("weights"), 0o644).unwrap();
                file.append(bytes).unwrap();
                file
            };
            let contents = || fs::read_to_string(folder.path().join("weights")).ok();

            let first = begin(b"first");
            assert_eq!(contents(), None);
            first.finish().unwrap();
            drop(begin(b"abandoned"));
            let second = begin(b"second");
            assert_eq!(contents().as_deref(), Some("first"));
            second.finish().unwrap();
            assert_eq!(contents().as_deref(), Some("second"));
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        }
    }
}
