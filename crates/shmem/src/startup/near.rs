//! The third exchange: each PE maps the others on its host. They are near only if every one of them has succeeded.

use std::io;

use super::Exchanges;
use super::pe_info::PeInfo;
use crate::memory::{HEAP, Mapping, MemoryHandle};
use crate::transport::ControlPage;

/// Our mappings of another PE on this host.
pub struct MappedPe {
    pub pe: usize,
    pub rank_on_host: usize,
    pub control: ControlPage,
    /// The regions of the segments that it shares, each with the segment's number.
    pub regions: Vec<(usize, Mapping)>,
}

/// The other PEs on this host, or why they are all far.
pub type Mapped = Result<Vec<MappedPe>, String>;

/// `may_map` is false if the settings forbid it.
pub fn map_host(exchanges: &Exchanges, on_host: &[usize], all: &[PeInfo], may_map: bool) -> io::Result<Mapped> {
    let (me, _) = exchanges.launcher.position();
    let mapped = map_others(me, on_host, all, may_map);
    let our_failure: Option<String> = mapped.as_ref().err().cloned();
    let failures = exchanges.exchange("mapped", &our_failure, on_host.iter().copied())?;
    match failures.into_iter().flatten().next() {
        Some(first_failure) => Ok(Err(first_failure)),
        None => Ok(mapped),
    }
}

fn map_others(me: usize, on_host: &[usize], all: &[PeInfo], may_map: bool) -> Mapped {
    let mut mapped = Vec::new();
    for (rank_on_host, &pe) in on_host.iter().enumerate() {
        if pe == me {
            continue;
        }
        if !may_map {
            return Err(format!("PE {me}'s POLYRAIL_TRANSPORTS leaves out host"));
        }
        let explain = |error| format!("PE {me} cannot map PE {pe}'s heap: {error}");
        let control = ControlPage::map(all[pe].control, on_host.len()).map_err(explain)?;
        let regions = map_regions(&all[pe]).map_err(explain)?;
        mapped.push(MappedPe { pe, rank_on_host, control, regions });
    }
    Ok(mapped)
}

/// The executable's segments may be private, and are then reached through the engine. The heap must not be.
fn map_regions(info: &PeInfo) -> io::Result<Vec<(usize, Mapping)>> {
    let mut regions = Vec::new();
    for (segment, (region, handle)) in info.segments.iter().enumerate() {
        if segment == HEAP || !matches!(handle, MemoryHandle::Private) {
            regions.push((segment, handle.map(region.len() as usize)?));
        }
    }
    Ok(regions)
}
