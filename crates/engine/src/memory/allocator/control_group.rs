//! The memory limits of this process's control groups, and what counts against them.

use std::fs;
use std::path::{Path, PathBuf};

/// What the two versions of control groups call the same things.
struct Names {
    hierarchy: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// Entries of `memory.stat` that count the groups below too.
    active_file: &'static str,
    inactive_file: &'static str,
    cache: &'static str,
    shmem: &'static str,
    unevictable: &'static str,
}

const VERSION_1: Names = Names {
    hierarchy: "memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    active_file: "total_active_file",
    inactive_file: "total_inactive_file",
    cache: "total_cache",
    shmem: "total_shmem",
    unevictable: "total_unevictable",
};

const VERSION_2: Names = Names {
    hierarchy: "",
    limit: "memory.max",
    usage: "memory.current",
    active_file: "active_file",
    inactive_file: "inactive_file",
    cache: "file",
    shmem: "shmem",
    unevictable: "unevictable",
};

/// A group that has a limit.
pub(super) struct Group {
    pub limit: u64,
    folder: PathBuf,
    names: &'static Names,
}

fn read_number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

impl Group {
    pub fn of_this_process() -> Vec<Self> {
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self::find(&membership, Path::new("/sys/fs/cgroup"))
    }

    /// A container sees its group as the root. Under Slurm or systemd, a limit is on our group or on any above it.
    fn find(membership: &str, root: &Path) -> Vec<Self> {
        let mut groups = Vec::new();
        for line in membership.lines() {
            let Some((controllers, path)) = line.split_once(':').and_then(|(_, rest)| rest.split_once(":/")) else {
                continue;
            };
            let names = match controllers {
                "" => &VERSION_2,
                _ if controllers.split(',').any(|name| name == "memory") => &VERSION_1,
                _ => continue,
            };
            for ancestor in Path::new(path).ancestors() {
                let folder = root.join(names.hierarchy).join(ancestor);
                if let Some(limit) = read_number(&folder.join(names.limit)) {
                    groups.push(Self { limit, folder, names });
                }
            }
        }
        groups
    }

    pub fn usage(&self) -> u64 {
        read_number(&self.folder.join(self.names.usage)).unwrap_or(0)
    }

    /// The part of its usage that the kernel frees by itself under pressure: caches of files, but not shared memory.
    pub fn reclaimable(&self) -> u64 {
        let stat = fs::read_to_string(self.folder.join("memory.stat")).unwrap_or_default();
        let entry = |name: &str| -> u64 {
            let value = stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
            value.unwrap_or(0)
        };
        let names = self.names;
        // The two agree on Linux, but a sandbox's kernel may report only one of them.
        let on_file_lists = entry(names.active_file) + entry(names.inactive_file);
        let cached = entry(names.cache).saturating_sub(entry(names.shmem) + entry(names.unevictable));
        on_file_lists.max(cached) + entry("slab_reclaimable")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_limit_on_the_way_to_the_root_counts_with_its_own_usage() {
        let root = std::env::temp_dir().join(format!("polyrail-groups-{}", std::process::id()));
        for (file, text) in [
            ("slurm/job/step/memory.max", "max"),
            ("slurm/job/memory.max", "3000"),
            ("slurm/memory.max", "5000"),
            ("slurm/memory.current", "4000"),
            ("slurm/memory.stat", "anon 900\nfile 3000\nfile_mapped 7\nshmem 2000\nslab_reclaimable 100"),
            ("memory/memory.limit_in_bytes", "7000"),
            ("memory/memory.usage_in_bytes", "6000"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\ntotal_active_file 200"),
        ] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), format!("{text}\n")).unwrap();
        }
        let found = |membership| -> Vec<_> {
            Group::find(membership, &root).iter().map(|it| (it.limit, it.usage(), it.reclaimable())).collect()
        };
        assert_eq!(found("0::/slurm/job/step\n"), [(3000, 0, 0), (5000, 4000, 1100)]);
        assert_eq!(found("5:cpu:/slurm\n4:hugetlb,memory:/docker/hidden\n0::/\n"), [(7000, 6000, 700)]);
        assert!(found("0::/\n").is_empty() && found("").is_empty());
        fs::remove_dir_all(root).unwrap();
    }
}
