//! Giving each PE cores of its own. Two that wait for each other on one core are a hundred times slower, and the
//! scheduler is in no hurry to part them.

/// The cores that we may use, with those that share a package or a physical core side by side.
pub fn allowed() -> Vec<usize> {
    let mut set = set_of(&[]);
    // SAFETY: it fills in at most that many bytes. If it fails, the set stays empty and nothing is bound.
    unsafe { libc::sched_getaffinity(0, size_of_val(&set), &mut set) };
    // SAFETY: the numbers are within the set.
    let mut cores: Vec<_> = (0..8 * size_of_val(&set)).filter(|core| unsafe { libc::CPU_ISSET(*core, &set) }).collect();
    let topology = |core: usize, name: &str| {
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/topology/{name}"))
            .ok()?
            .trim()
            .parse::<i64>()
            .ok()
    };
    cores.sort_by_cached_key(|core| (topology(*core, "physical_package_id"), topology(*core, "core_id")));
    cores
}

/// A PE's equal share of all the cores, if there are enough for one each.
pub fn share(cores: &[usize], pe: usize, pes: usize) -> Option<libc::cpu_set_t> {
    (pes <= cores.len()).then(|| set_of(&cores[pe * cores.len() / pes..(pe + 1) * cores.len() / pes]))
}

fn set_of(cores: &[usize]) -> libc::cpu_set_t {
    // SAFETY: a zeroed set is empty, and the cores came from another.
    unsafe {
        let mut set = std::mem::zeroed();
        cores.iter().for_each(|core| libc::CPU_SET(*core, &mut set));
        set
    }
}
