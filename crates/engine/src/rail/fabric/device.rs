//! One fabric rail: its registrations, and a port for each direction.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use polyrail_proto::RegionId;

use super::library::{Domain, Registration};
use super::nics::Nic;
use super::port::Port;
use crate::memory::{Memory, Pin};
use crate::monitor::log_once;
use crate::progress::Poller;
use crate::sync::lock;

/// Filled by whichever thread needs it first, with `None` if the device refuses the memory.
type Entry = Arc<OnceLock<Option<Registration>>>;

pub(super) struct Device {
    pub nic: Nic,
    pub domain: Arc<dyn Domain>,
    /// Lanes that we dial and lanes that we accept have separate endpoints. So a caller who drives its own lanes never
    /// holds up a peer's, and two engines never connect one pair of endpoints from both ends at once.
    pub dialling: Arc<Port>,
    pub listening: Arc<Port>,
    registrations: Mutex<BTreeMap<RegionId, Entry>>,
}

/// A region's registration, while the region cannot be revoked.
pub(super) struct Registered<'a> {
    entry: Entry,
    pub memory: &'a Memory,
    _pin: Pin<'a>,
}

impl Registered<'_> {
    pub fn get(&self) -> Option<&Registration> {
        self.entry.get()?.as_ref()
    }
}

impl Device {
    pub fn new(nic: Nic, domain: Arc<dyn Domain>, poller: &Arc<Poller>) -> Self {
        let [dialling, listening] = [(); 2].map(|()| Port::new(Arc::clone(&domain), Arc::clone(poller)));
        Self { nic, domain, dialling, listening, registrations: Mutex::default() }
    }

    /// Registers a region if that has not been tried. `None` once it has been revoked.
    pub fn register<'a>(&self, memory: &'a Memory) -> Option<Registered<'a>> {
        let pin = memory.pin()?;
        let entry = self.entry(memory);
        entry.get_or_init(|| {
            if !self.domain.traits().takes(memory.backing.medium) {
                return None;
            }
            // SAFETY: the region is pinned now, and `forget` drops the registration before revoking it ends. An alias
            // may leave the registration to its original, which keeps the memory mapped and is revoked after it.
            let registered = unsafe { Arc::clone(&self.domain).register(&memory.backing) };
            let (id, len, nic) = (memory.id, memory.backing.len, &self.nic);
            let warn = |error: &_| {
                // Every device tends to refuse every further region for the same reason.
                log_once!(
                    warn,
                    "{nic} will copy region {id} of {len} bytes, and others that it cannot register (see ulimit -l): {error}"
                );
            };
            registered.inspect_err(warn).ok()
        });
        Some(Registered { entry, memory, _pin: pin })
    }

    /// An alias that shares a registration is listed too, so that `forget` stops the reads into it.
    fn entry(&self, memory: &Memory) -> Entry {
        let mut registrations = lock(&self.registrations);
        let Some(original) = &memory.registered_as else {
            return Arc::clone(registrations.entry(memory.id).or_default());
        };
        let entry = Arc::clone(registrations.entry(original.id).or_default());
        Arc::clone(registrations.entry(memory.id).or_insert(entry))
    }

    /// Ends the device's use of a region that has been revoked, and closes its key unless that is another's.
    pub fn forget(&self, region: RegionId) {
        // It stays listed meanwhile, so that a second caller also waits until the device has let go.
        if lock(&self.registrations).contains_key(&region) {
            self.dialling.forget(region);
            self.listening.forget(region);
            lock(&self.registrations).remove(&region);
        }
    }

    pub fn close(&self) {
        self.dialling.close();
        self.listening.close();
    }
}
