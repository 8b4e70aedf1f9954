//! Lending memory, and taking it back.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use polyrail::Rights;
use polyrail_lab::eventually;
use polyrail_store::ErrorKind::{Closed, Invalid, NameTaken};
use polyrail_store::{Mount, Pin};

use crate::rig::*;

#[test]
fn one_holder_lends_many_regions_under_one_name() {
    let pool = Pool::new();
    let sizes: Vec<_> = (1..=100).map(|pages| pages * 4 * KIB).collect();
    let ((_holder, mounts), store) = (pool.holder("many", &sizes), pool.client());
    let objects = Objects::new("page", sizes.iter().sum::<usize>() / (4 * KIB), 4 * KIB).put(&store);
    objects.assert_present(&store);

    let status = pool.status();
    assert_eq!((holder_names(&status), status.used), (vec!["many"], status.capacity));
    let listed: BTreeSet<_> = status.holders[0].mounts.iter().map(|mount| (mount.id, mount.len as usize)).collect();
    assert_eq!(listed, mounts.iter().map(|mount| (mount.id(), mount.len())).collect());
    for description in store.describe_many(&objects.keys) {
        let address = description.unwrap().replicas[0][0].address as usize;
        assert!(mounts.iter().any(|mount| (mount.address()..mount.address() + mount.len()).contains(&address)));
    }
}

#[test]
fn overlapping_and_repeated_mounts_are_refused() {
    let pool = Pool::new();
    let (store, _) = pool.holder("h", &[]);
    let memory = std::sync::Arc::new(store.engine().allocate(3 * MIB, Rights::None).unwrap());
    let mount = |offset: usize, len: usize| {
        // SAFETY: the range lies in `memory`, which the new region keeps alive and nothing else uses.
        let region =
            unsafe { store.engine().register_raw(memory.as_ptr().add(offset), len, Rights::Read, memory.clone()) };
        store.mount_region(region.unwrap())
    };
    let middle = mount(MIB, MIB).unwrap();
    let objects = Objects::new("k", 16, 64 * KIB).put(&store);
    for (offset, len) in [(MIB, MIB), (0, MIB + 1), (2 * MIB - 1, MIB), (MIB + 5, 10), (0, 3 * MIB)] {
        assert_fails(mount(offset, len), Invalid, "overlap");
    }
    let _neighbours = [mount(0, MIB).unwrap(), mount(2 * MIB, MIB).unwrap()];
    assert_eq!(middle.unmount().unwrap().lost, 0);
    let _again = mount(MIB, MIB).unwrap();
    objects.assert_present(&store);
}

#[test]
fn memory_that_cannot_be_lent_is_refused() {
    let pool = Pool::new();
    let (store, other) = (pool.client(), pool.client());
    assert_fails(store.mount(0), Invalid, "");
    assert_fails(store.mount_region(other.engine().allocate(MIB, Rights::Read).unwrap()), Invalid, "engine");
    let file = tempfile::tempfile().unwrap();
    file.set_len(MIB as u64).unwrap();
    let file = store.engine().register_file(&file, 0..1 << 20, Rights::Read).unwrap();
    assert_fails(store.mount_region(file), Invalid, "a file region cannot be mounted");
    assert!(store.mount(usize::MAX / 2).is_err());
    assert_eq!(pool.status().capacity, 0);
}

#[test]
fn a_graceful_unmount_moves_objects_to_other_mounts_and_holders() {
    let pool = Pool::new();
    let ((holder, mut mounts), store) = (pool.holder("leaving", &[MIB]), pool.client());
    let all = [("empty", 2, 0), ("small", 100, 1000), ("large", 1, 800 * KIB)];
    let all = all.map(|(prefix, count, len)| Objects::new(prefix, count, len).put(&store));
    let version = || store.describe_many(&["large/0"]).remove(0).unwrap().version;
    let (before, second) = (version(), holder.mount(400 * KIB).unwrap());
    let _other = pool.holder("staying", &[600 * KIB, 600 * KIB]);

    let unmounted = mounts.remove(0).unmount().unwrap();
    assert_eq!((unmounted.moved, unmounted.lost), (103, 0));
    all.iter().for_each(|objects| objects.assert_present(&store));
    assert_eq!(second.unmount().unwrap().lost, 0);
    drop(holder);
    all.iter().for_each(|objects| objects.assert_present(&store));
    assert_eq!(version(), before, "a move is not a put");
}

#[test]
fn a_graceful_unmount_reports_exactly_what_did_not_fit_and_saves_pins_first() {
    let pool = Pool::new();
    let ((_holder, mut mounts), store) = (pool.holder("leaving", &[MIB]), pool.client());
    let plain = Objects::new("plain", 12, 64 * KIB).put(&store);
    let precious = Objects::new("precious", 4, 64 * KIB).put_with(&store, &pinned(Pin::Hard));
    let _other = pool.holder("staying", &[6 * 64 * KIB]);

    let mut unmounted = mounts.remove(0).unmount().unwrap();
    precious.assert_present(&store);
    let mut missing = plain.missing(&store);
    missing.sort();
    unmounted.lost_keys.sort();
    assert_eq!((unmounted.moved, unmounted.lost, unmounted.lost_keys), (6, 10, missing));
}

#[test]
fn mounts_that_leave_together_move_nothing_to_each_other() {
    let pool = Pool::new();
    let ((_holder, mounts), store) = (pool.holder("leaving", &[MIB; 4]), pool.client());
    let objects = Objects::new("k", 24, 64 * KIB).put(&store);
    let _other = pool.holder("staying", &[2 * MIB]);
    let unmounted = Mount::unmount_all(mounts).unwrap();
    assert_eq!((unmounted.moved, unmounted.lost), (24, 0));
    objects.assert_present(&store);
}

#[test]
fn the_last_mount_can_leave_and_says_what_goes_with_it() {
    let pool = Pool::new();
    let (store, mut mounts) = pool.holder("h", &[MIB]);
    let objects = Objects::new("k", 5, KIB).put(&store);
    assert_eq!(mounts.remove(0).unmount().unwrap().lost, 5);
    objects.assert_absent(&store);
}

#[test]
fn dropping_a_handle_unmounts_that_mount_alone() {
    let pool = Pool::new();
    let ((holder, first), store) = (pool.holder("h", &[MIB]), pool.client());
    let doomed = Objects::new("doomed", 16, 64 * KIB).put(&store);
    let _second = holder.mount(MIB).unwrap();
    let kept = Objects::new("kept", 16, 64 * KIB).put(&store);
    drop(first);
    doomed.assert_absent(&store);
    kept.assert_present(&store);
    eventually("the pool shrinks", || pool.status().capacity == MIB as u64);
}

#[test]
fn a_handle_may_outlive_its_closed_store() {
    let pool = Pool::new();
    let (store, mut mounts) = pool.holder("h", &[MIB, MIB]);
    store.close();
    eventually("the holder has left", || pool.status().holders.is_empty());
    assert_fails(store.get("k"), Closed, "closed");
    assert_fails(store.mount(MIB), Closed, "closed");
    drop(store);
    assert_fails(mounts.remove(0).unmount(), Closed, "closed");
}

#[test]
fn a_name_belongs_to_one_live_holder() {
    let pool = Pool::new();
    let first = pool.holder("twin", &[MIB]);
    let objects = Objects::new("k", 4, KIB).put(&first.0);
    let (second, _) = pool.holder("twin", &[]);
    assert_fails(second.mount(MIB), NameTaken, "twin");
    objects.assert_present(&second);

    drop(first);
    eventually("the first has left", || pool.status().holders.is_empty());
    let _mount = second.mount(MIB).unwrap();
    objects.changed().put(&second).assert_present(&second);
}

#[test]
fn mounts_come_and_go_under_load_and_nothing_is_lost() {
    let pool = Pool::new();
    let holders = ["a", "b"].map(|name| pool.holder(name, &[]).0);
    let mut mounts: Vec<_> = (0..4).map(|number| holders[number % 2].mount(2 * MIB).unwrap()).collect();
    let resting = Objects::new("resting", 40, 20_000).put(&holders[0]);
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for user in 1..=2 {
            let (store, is_over, resting) = (pool.client(), &is_over, &resting);
            scope.spawn(move || {
                let mut objects = Objects::new(&format!("busy{user}"), 8, 30_000);
                while !is_over.load(Ordering::Relaxed) {
                    objects =
                        objects.changed().put_with(&store, &options(|it| (it.replace, it.replicas) = (true, user)));
                    resting.assert_present(&store);
                    objects.assert_present(&store);
                }
            });
        }
        let _ends_the_load = SetOnDrop(&is_over);
        for round in 0..12 {
            mounts.push(holders[round % 2].mount(2 * MIB).unwrap());
            assert_eq!(mounts.remove(0).unmount().unwrap().lost, 0);
        }
    });
    resting.assert_present(&holders[1]);
}
