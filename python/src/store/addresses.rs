//! Mooncake's batches: for each key, one raw address and size, or a list of them.

use std::collections::HashMap;
use std::sync::Arc;

use polyrail::{Engine, Region};
use pyo3::prelude::*;

use super::arguments::each;
use super::registry::{find, register};
use crate::compat::address_map::LocalRegions;
use crate::error::Result;
use crate::integers::{append, integers};

/// A row of integers for each key.
pub struct Rows {
    items: Vec<u64>,
    /// Where each row ends. `None` if each has one item.
    ends: Option<Vec<usize>>,
}

impl Rows {
    pub fn read(rows: &Bound<'_, PyAny>, nested: bool) -> Result<Rows> {
        if !nested {
            return Ok(Rows { items: integers(rows)?, ends: None });
        }
        let mut items = Vec::new();
        let ends = each(rows, |row| {
            append(row, &mut items)?;
            Ok(items.len())
        })?;
        Ok(Rows { items, ends: Some(ends) })
    }

    pub fn len(&self) -> usize {
        self.ends.as_ref().map_or(self.items.len(), Vec::len)
    }

    pub fn row(&self, index: usize) -> &[u64] {
        match &self.ends {
            None => &self.items[index..=index],
            Some(ends) => &self.items[index.checked_sub(1).map_or(0, |before| ends[before])..ends[index]],
        }
    }
}

/// The regions behind a batch's addresses.
pub struct Buffers<'a> {
    addresses: &'a Rows,
    sizes: &'a Rows,
    registered: &'a LocalRegions,
    /// Mooncake's TCP transport takes memory that was never registered, so that is registered for this call.
    borrowed: HashMap<(u64, u64), Arc<Region>>,
}

impl<'a> Buffers<'a> {
    pub fn new(addresses: &'a Rows, sizes: &'a Rows, registered: &'a LocalRegions) -> Buffers<'a> {
        Buffers { addresses, sizes, registered, borrowed: HashMap::new() }
    }

    /// Makes a key's buffers usable, or says why they are not.
    pub fn admit(&mut self, engine: &Engine, index: usize) -> std::result::Result<(), String> {
        let (addresses, sizes) = (self.addresses.row(index), self.sizes.row(index));
        if addresses.len() != sizes.len() {
            return Err(format!("it has {} buffers, but {} sizes", addresses.len(), sizes.len()));
        }
        for (&address, &size) in addresses.iter().zip(sizes) {
            if size > 0 && self.place(address, size).is_none() {
                // SAFETY: Mooncake's callers keep their buffers valid during the call, which the region ends with.
                let entry = unsafe { register(engine, address, size) }.map_err(|error| error.to_string())?;
                self.borrowed.insert((address, size), entry.region);
            }
        }
        Ok(())
    }

    /// For each buffer of an admitted key that is not empty: its place in the row, its region, offset and length.
    pub fn parts(&self, index: usize) -> impl Iterator<Item = (usize, &Region, usize, usize)> {
        let buffers = self.addresses.row(index).iter().zip(self.sizes.row(index)).enumerate();
        buffers.filter(|&(_, (_, &size))| size > 0).filter_map(|(place, (&address, &size))| {
            self.place(address, size).map(|(region, offset)| (place, region, offset, size as usize))
        })
    }

    fn place(&self, address: u64, size: u64) -> Option<(&Region, usize)> {
        find(self.registered, address, size).or_else(|| Some((&**self.borrowed.get(&(address, size))?, 0)))
    }
}
