//! The trees follow the instances' published counts of GPUs and NICs. They were not recorded on the instances.

use std::fs;
use std::os::unix::fs::symlink;

use polyrail_proto::wire::Distance;

use super::*;

struct Tree(PathBuf);

impl Tree {
    fn new(name: &str) -> Self {
        let root = std::env::temp_dir().join(format!("polyrail-sysfs-{}-{name}", std::process::id()));
        for folder in ["class/net", "class/infiniband", "devices/virtual/net"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        Self(root)
    }

    fn sysfs(&self) -> Sysfs<'_> {
        Sysfs(&self.0)
    }

    fn device(&self, path: &str, node: i32) -> PathBuf {
        let device = self.0.join("devices").join(path);
        fs::create_dir_all(&device).unwrap();
        fs::write(device.join("numa_node"), format!("{node}\n")).unwrap();
        device
    }

    fn name(&self, device: &Path, class: &str, name: &str) {
        let entry = device.join(class).join(name);
        fs::create_dir_all(&entry).unwrap();
        symlink("../..", entry.join("device")).unwrap();
        symlink(entry, self.0.join("class").join(class).join(name)).unwrap();
    }

    fn stack(&self, name: &str, lower: &[&str]) {
        let entry = self.0.join("devices/virtual/net").join(name);
        fs::create_dir_all(&entry).unwrap();
        for lower in lower {
            symlink(self.0.join("class/net").join(lower), entry.join(format!("lower_{lower}"))).unwrap();
        }
        symlink(entry, self.0.join("class/net").join(name)).unwrap();
    }

    /// Two nodes with eight GPUs in all, spread with the EFAs over switches. Returns the GPUs and the rails.
    fn instance(&self, switches: usize, nics: usize) -> (Vec<Place>, Vec<String>) {
        let (mut gpus, mut rails) = (Vec::new(), Vec::new());
        for switch in 0..switches {
            let (bus, node) = (0x44 + 0x11 * switch, (2 * switch / switches) as i32);
            for port in 0..(nics + 8) / switches {
                let (upstream, downstream, own) = (bus + 1, bus + 2, bus + 3 + port);
                let bridges = format!("0000:{bus:02x}:00.0/0000:{upstream:02x}:00.0/0000:{downstream:02x}:00.{port}");
                let device = self.device(&format!("pci0000:{bus:02x}/{bridges}/0000:{own:02x}:00.0"), node);
                if port < nics / switches {
                    self.name(&device, "infiniband", &format!("rdmap{own}s0"));
                    rails.push(format!("efa/rdmap{own}s0"));
                } else {
                    gpus.push(of_device(&device).unwrap());
                }
            }
        }
        (gpus, rails)
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}

#[test]
fn gpus_and_nodes_of_cloud_instances_find_their_own_nics() {
    for (name, switches, nics) in [("p5", 8, 32), ("p5en", 4, 16), ("p6-b200", 4, 8)] {
        let tree = Tree::new(name);
        let (gpus, rails) = tree.instance(switches, nics);
        let at = |place: &Place, distance| -> Vec<usize> {
            (0..nics).filter(|nic| tree.sysfs().rail(&rails[*nic]).distance(place) == distance).collect()
        };
        let group = |index: usize, of: usize| (index * nics / of..(index + 1) * nics / of).collect::<Vec<_>>();
        assert_eq!(gpus.len(), 8);
        for (index, gpu) in gpus.iter().enumerate() {
            assert_eq!(at(gpu, Distance::Switch), group(index * switches / 8, switches), "{name}, GPU {index}");
            assert_eq!(at(gpu, Distance::OtherNode), group(1 - index / 4, 2), "{name}, GPU {index}");
        }
        for node in 0..2 {
            let memory = Place { node: Some(node as u32), ..Place::default() };
            assert_eq!(at(&memory, Distance::Node), group(node, 2), "{name}, node {node}");
        }
        assert_eq!(at(&Place::default(), Distance::Node), group(0, 1), "{name}: unknown memory prefers none");
    }
}

#[test]
fn cascaded_switches_are_nearer_than_a_processor() {
    let tree = Tree::new("cascade");
    let top = "pci10000:00/10000:00:01.0/10000:01:00.0";
    let left = tree.device(&format!("{top}/10000:02:00.0/10000:03:00.0/10000:04:00.0/10000:05:00.0"), 0);
    let right = tree.device(&format!("{top}/10000:02:01.0/10000:06:00.0/10000:07:00.0/10000:08:00.0"), 0);
    let apart = tree.device("pci10000:00/10000:00:02.0/10000:09:00.0", 0);
    tree.name(&left, "infiniband", "mlx5_0");
    let nic = tree.sysfs().rail("ib/mlx5_0:2");
    assert_eq!(nic.distance(&of_device(&right).unwrap()), Distance::RootPort);
    assert_eq!(nic.distance(&of_device(&apart).unwrap()), Distance::Node);
}

#[test]
fn virtual_interfaces_are_where_their_nics_agree() {
    let tree = Tree::new("virtual");
    for (name, slot, node) in [("eth0", 1, 0), ("eth1", 2, 0), ("eth2", 3, 1), ("eth3", 4, -1)] {
        let function = tree.device(&format!("pci0000:00/0000:00:0{slot}.0/0000:0{slot}:00.0"), node);
        tree.name(&function.join("virtio0"), "net", name);
    }
    tree.stack("near", &["eth0", "eth1"]);
    tree.stack("near.7", &["near"]);
    tree.stack("split", &["eth0", "eth2"]);
    tree.stack("veth0", &["veth1"]);
    tree.stack("veth1", &["veth0"]);
    let nodes = ["eth2", "eth3", "near.7", "split", "veth0", "absent"].map(|name| tree.sysfs().rail(name).node);
    assert_eq!(nodes, [Some(1), None, Some(0), None, None, None]);
}

#[test]
fn memory_has_a_node_only_once_it_has_pages() {
    let mapping = crate::memory::mapping::Mapping::anonymous(1 << 20).unwrap();
    assert_eq!((node_of_pages(mapping.base(), 1 << 20), node_of_pages(mapping.base(), 0)), (None, None));
    let touched = 7u64;
    let node = node_of_pages(std::hint::black_box(&raw const touched).addr(), 8);
    // A kernel without NUMA, or a sandbox, has no such call.
    if let Some(node) = node {
        assert!(Path::new(&format!("/sys/devices/system/node/node{node}")).exists());
    }
}
