//! The first exchange: which PEs share a host, and whether all agree on the version and the size of the heap.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use super::exchange::{Exchanges, decode, encode};

/// Where the PEs are.
pub struct Layout {
    /// For each PE, the first PE on its host.
    pub hosts: Vec<u32>,
    /// The PEs on our host, in order.
    pub on_host: Vec<usize>,
    /// How many cores any of those may run on.
    pub cores_on_host: usize,
    /// A secret that PE 0 has made for this job.
    pub token: String,
}

/// Its shape is the same in every version, so that PEs of different versions can name each other's.
#[derive(Serialize, Deserialize)]
struct Hello {
    /// In words, what all PEs must have in common.
    terms: String,
    /// An encoded [`Placement`].
    placement: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Placement {
    host: String,
    /// A bit for each core that the PE may run on.
    cores: Vec<u64>,
    /// Empty, except on PE 0.
    token: Vec<u8>,
}

pub fn exchange_layout(exchanges: &Exchanges, heap_len: usize) -> io::Result<Layout> {
    let (me, pes) = exchanges.launcher.position();
    let ours = Hello {
        terms: format!("Polyrail {} and a symmetric heap of {heap_len} bytes", env!("CARGO_PKG_VERSION")),
        placement: encode(&Placement::of_this_pe(me)?)?,
    };
    let mut all: Vec<Placement> = Vec::new();
    for (pe, theirs) in exchanges.exchange("hosts", &ours, 0..pes)?.iter().enumerate() {
        if theirs.terms != ours.terms {
            return Err(io::Error::other(format!("PE {pe} has {}, but this one has {}", theirs.terms, ours.terms)));
        }
        all.push(decode(pe, &theirs.placement)?);
    }

    let mut first_on_host = HashMap::new();
    let hosts: Vec<u32> = (0..pes).map(|pe| *first_on_host.entry(&all[pe].host).or_insert(pe as u32)).collect();
    let on_host: Vec<usize> = (0..pes).filter(|pe| hosts[*pe] == hosts[me]).collect();
    let cores: HashSet<usize> = on_host.iter().flat_map(|pe| all[*pe].core_numbers()).collect();
    let token = all[0].token.iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(Layout { hosts, on_host, cores_on_host: cores.len(), token })
}

impl Placement {
    fn of_this_pe(me: usize) -> io::Result<Self> {
        // As for the engine, a host is a kernel and a network namespace.
        let namespace = std::fs::metadata("/proc/thread-self/ns/net")?.ino();
        let host = format!("{}/{namespace}", polyrail::internal::machine_id());
        let mut token = vec![0; if me == 0 { 16 } else { 0 }];
        getrandom::fill(&mut token).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self { host, cores: allowed_cores(), token })
    }

    fn core_numbers(&self) -> impl Iterator<Item = usize> {
        (0..64 * self.cores.len()).filter(|core| self.cores[core / 64] >> (core % 64) & 1 == 1)
    }
}

/// A bit for each, without the words of zeros at the end.
fn allowed_cores() -> Vec<u64> {
    let mut words = [0u64; size_of::<libc::cpu_set_t>() / 8];
    // SAFETY: it fills in at most that many bytes.
    unsafe { libc::sched_getaffinity(0, size_of_val(&words), words.as_mut_ptr().cast()) };
    let used = words.iter().rposition(|word| *word != 0).map_or(0, |last| last + 1);
    words[..used].to_vec()
}
