//! NIXL's `FILE` memory: ranges of this process's files, by device number and offset.
//!
//! Peers have no rights to them, so they are in no metadata and no listing, where an offset could pass for an address.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

use polyrail::internal::lock;
use polyrail::{ErrorKind, Region, RemoteRegion, Rights};
use pyo3::prelude::*;

use super::address_map::{AddressMap, Entry};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::file;
use crate::integers::integers;
use crate::lifetime::Core;

/// Its region begins at the start of the file, and closes when the last range in it is deregistered.
struct OpenFile {
    _region: Region,
    descriptor: RemoteRegion,
}

#[derive(Default)]
pub struct Files {
    by_device: HashMap<u64, AddressMap<Arc<OpenFile>>>,
    last_id: u64,
}

impl Files {
    /// The newest registration counts, since its descriptor may have been another file's before.
    pub fn locate(&self, device: u64, offset: u64, len: u64) -> Result<&RemoteRegion> {
        let entry = self.by_device.get(&device).and_then(|ranges| ranges.holding(offset, len));
        entry.map(|entry| &entry.region.descriptor).ok_or_else(|| unregistered(device, offset, len))
    }
}

/// The caller makes one change at a time.
#[pyclass(frozen, module = "polyrail._native")]
pub struct FileMap {
    pub core: Arc<Core>,
    pub files: Mutex<Files>,
}

#[pymethods]
impl FileMap {
    #[new]
    fn new(engine: &Engine) -> FileMap {
        FileMap { core: engine.core.clone(), files: Mutex::default() }
    }

    /// Registers every (offset, length, device), or none. A device is a file descriptor, unless `opened` has one for it.
    fn register(&self, triples: &Bound<'_, PyAny>, opened: HashMap<u64, RawFd>) -> Result<()> {
        let (py, wanted) = (triples.py(), by_device(triples)?);
        // One region for all of a file's ranges, since each region takes a descriptor.
        let open = |(device, ranges): (u64, Vec<(u64, u64)>)| {
            let descriptor = opened.get(&device).copied().or(device.try_into().ok());
            let descriptor = descriptor.ok_or_else(|| Error::invalid(format!("{device} is not a file descriptor")))?;
            let end = ranges.iter().map(|(offset, len)| offset.saturating_add(*len)).max().unwrap_or(0);
            let region = self.core.engine.register_file(&file::borrow(descriptor)?.0, 0..end, Rights::None)?;
            Ok((device, ranges, Arc::new(OpenFile { descriptor: region.copy_descriptor(), _region: region })))
        };
        let added = py.detach(|| wanted.into_iter().map(open).collect::<Result<Vec<_>>>())?;
        let Files { by_device, last_id } = &mut *lock(&self.files);
        for (device, ranges, file) in added {
            let entries = ranges.into_iter().map(|(offset, len)| {
                *last_id += 1;
                Entry::spanning(offset, len, *last_id, file.clone())
            });
            by_device.entry(device).or_default().update(|_| true, entries);
        }
        Ok(())
    }

    /// Deregisters every range, or none if one is unknown.
    fn deregister(&self, triples: &Bound<'_, PyAny>) -> Result<()> {
        let (wanted, mut files, mut ended) = (by_device(triples)?, lock(&self.files), HashMap::new());
        for (&device, ranges) in &wanted {
            for &(offset, len) in ranges {
                let equal = files.by_device.get(&device).map(|known| known.all_exactly(offset, Some(len)));
                let entry = equal.and_then(|mut equal| equal.find(|entry| !ended.contains_key(&entry.id)));
                let entry = entry.ok_or_else(|| unregistered(device, offset, len))?;
                ended.insert(entry.id, entry.region.clone());
            }
        }
        for device in wanted.into_keys() {
            let mut known = files.by_device.remove(&device).unwrap_or_default();
            known.update(|entry| !ended.contains_key(&entry.id), []);
            if !known.entries().is_empty() {
                files.by_device.insert(device, known);
            }
        }
        drop(files);
        // Closing a region waits for its copies.
        triples.py().detach(|| drop(ended));
        Ok(())
    }

    fn __contains__(&self, device: u64) -> bool {
        lock(&self.files).by_device.contains_key(&device)
    }
}

/// Each device's offsets and lengths. As in NIXL, no bytes at offset 0 stand for a whole file of any size.
fn by_device(triples: &Bound<'_, PyAny>) -> Result<HashMap<u64, Vec<(u64, u64)>>> {
    let mut ranges = HashMap::<_, Vec<_>>::new();
    for &[offset, len, device] in integers(triples)?.as_chunks().0 {
        ranges.entry(device).or_default().push((offset, if (offset, len) == (0, 0) { largest_file() } else { len }));
    }
    Ok(ranges)
}

fn largest_file() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: u64::MAX, rlim_max: u64::MAX };
    // SAFETY: it writes one local variable.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur.min(i64::MAX as u64)
}

fn unregistered(device: u64, offset: u64, len: u64) -> Error {
    let message = format!("the {len} bytes at offset {offset} of file {device} are not one registered range");
    Error::refused(ErrorKind::UnknownRegion, message)
}
