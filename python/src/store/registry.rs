//! Memory that is registered once, so that puts and gets need not copy it.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use polyrail::internal::lock;
use polyrail::{Engine, ErrorKind, Region, Rights};
use polyrail_store::{Source, Target};
use pyo3::prelude::*;

use crate::compat::address_map::{Entry, LocalRegions};
use crate::error::{Error, Result};
use crate::memory::{self, Memory};

pub type Owner = Box<dyn Send + Sync>;

#[derive(Default)]
pub struct Registry(Mutex<Table>);

#[derive(Default)]
struct Table {
    regions: Arc<LocalRegions>,
    /// By address.
    owners: HashMap<u64, Owner>,
}

impl Registry {
    pub fn regions(&self) -> Arc<LocalRegions> {
        lock(&self.0).regions.clone()
    }

    /// # Safety
    /// The memory must stay mapped while its owner lives, or else until it is removed.
    pub unsafe fn add(&self, py: Python<'_>, engine: &Engine, memory: Memory) -> Result<()> {
        let (address, len, Memory { gpu, owner, .. }) = (memory.address as u64, memory.len as u64, memory);
        if len == 0 {
            return Err(Error::invalid("there is nothing to register: the memory is empty"));
        }
        // SAFETY: the caller's promise holds until the region is revoked, which precedes dropping `owner`.
        let entry = py.detach(|| unsafe { register(engine, gpu, address, len) })?;
        let mut table = lock(&self.0);
        if table.regions.overlaps(address, len) {
            return Err(Error::invalid(format!("the memory at {address:#x} overlaps memory that is registered")));
        }
        Arc::make_mut(&mut table.regions).update(|_| true, [entry]);
        table.owners.insert(address, owner);
        Ok(())
    }

    pub fn remove(&self, py: Python<'_>, address: u64) -> Result<()> {
        let mut table = lock(&self.0);
        let Some(entry) = table.regions.exactly(address, None).cloned() else {
            return Err(Error::refused(ErrorKind::UnknownRegion, format!("no memory is registered at {address:#x}")));
        };
        Arc::make_mut(&mut table.regions).update(|other| other.id != entry.id, []);
        let _owner = table.owners.remove(&address);
        drop(table);
        Ok(py.detach(|| entry.region.revoke())?)
    }

    pub fn clear(&self, py: Python<'_>) {
        let table = std::mem::take(&mut *lock(&self.0));
        // It fails only in a forked child, where nothing is using the memory.
        py.detach(|| table.regions.entries().iter().for_each(|entry| drop(entry.region.revoke())));
    }
}

/// Registers memory for this process's own transfers. Peers get no rights to it.
///
/// # Safety
/// As for [`Engine::register_raw`].
pub unsafe fn register(
    engine: &Engine,
    gpu: Option<u32>,
    address: u64,
    len: u64,
) -> polyrail::Result<Entry<Arc<Region>>> {
    // SAFETY: the caller's promise.
    let region = unsafe { memory::register(engine, gpu, address as usize, len as usize, Rights::None) }?;
    Ok(Entry::new(&region.descriptor(), Arc::new(region)))
}

/// The registered region that holds a range, and the offset in it.
pub fn find(regions: &LocalRegions, address: u64, len: u64) -> Option<(&Region, usize)> {
    regions.holding(address, len).map(|entry| (&*entry.region, (address - entry.start) as usize))
}

/// Where the parts of one call's values are. GPU memory that is not registered is so until this is dropped.
pub struct Places<'a> {
    regions: Arc<LocalRegions>,
    values: PhantomData<&'a Memory>,
}

impl<'a> Places<'a> {
    pub fn new(engine: &Engine, mut regions: Arc<LocalRegions>, values: &'a [Vec<Memory>]) -> Result<Places<'a>> {
        let mut borrowed = Vec::new();
        for part in values.iter().flatten().filter(|part| part.gpu.is_some() && part.len > 0) {
            let (address, len) = (part.address as u64, part.len as u64);
            if regions.holding(address, len).is_none() {
                // SAFETY: `values` keeps the memory in place, and outlives the only handle to the region.
                borrowed.push(unsafe { register(engine, part.gpu, address, len) }?);
            }
        }
        if !borrowed.is_empty() {
            Arc::make_mut(&mut regions).update(|_| true, borrowed);
        }
        Ok(Places { regions, values: PhantomData })
    }

    /// `None` only for host memory.
    fn find(&self, memory: &Memory) -> Option<(&Region, usize)> {
        let found = find(&self.regions, memory.address as u64, memory.len as u64);
        assert!(found.is_some() || memory.gpu.is_none() || memory.len == 0, "it is not one of the call's values");
        found
    }

    pub fn source(&self, memory: &'a Memory) -> Source<'_> {
        match self.find(memory) {
            _ if memory.len == 0 => Source::Bytes(&[]),
            Some((region, offset)) => Source::Region { region, offset, len: memory.len },
            // SAFETY: `memory` keeps these host bytes in place. Like any buffer, it must not change during the call.
            None => Source::Bytes(unsafe { std::slice::from_raw_parts(memory.address as *const u8, memory.len) }),
        }
    }

    /// # Safety
    /// The memory must be writable, and overlap no other target that is in use.
    pub unsafe fn target(&self, memory: &'a Memory) -> Target<'_> {
        match self.find(memory) {
            _ if memory.len == 0 => Target::Bytes(&mut []),
            Some((region, offset)) => Target::Region { region, offset, len: memory.len },
            // SAFETY: `memory` keeps these host bytes in place, and the caller promises the rest.
            None => Target::Bytes(unsafe { std::slice::from_raw_parts_mut(memory.address as *mut u8, memory.len) }),
        }
    }
}
