//! One master that dies and starts again, and its state file.

use std::fs;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use polyrail_lab::eventually;
use polyrail_store::ErrorKind::{NoSpace, StateFile};
use polyrail_store::{Master, MasterOptions, Pin, PutOptions, Store, Stored};
use tempfile::TempDir;

use crate::rig::*;
use crate::servers::{MasterProcess, Recipe, fresh_address};

/// Puts, upserts and removes all the while `faults` runs, and then checks that each had its effect.
/// `faults` is given a function that waits until more of them have succeeded.
pub fn under_load(store: &Store, faults: impl FnOnce(&dyn Fn())) {
    let (is_over, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
    let history = thread::scope(|scope| {
        let load = scope.spawn(|| {
            let (_ends_the_test, mut history) = (SetOnDrop(&is_over), Vec::new());
            let mut replaced = Objects::new("replaced", 3, 3000);
            while !is_over.load(SeqCst) {
                let round = rounds.fetch_add(1, SeqCst);
                let [kept, removed] = ["kept", "removed"].map(|it| Objects::new(&format!("{it}{round}"), 2, 200));
                // A call that is repeated for a new master may find its own work done.
                for objects in [&kept, &removed] {
                    objects.try_put(store, &replicas(2)).into_iter().for_each(|stored| _ = stored.unwrap());
                }
                assert!(store.remove_matching(&format!("^removed{round}/")).unwrap() <= 2);
                replaced = replaced.changed().put_with(store, &replacing());
                replaced.assert_present(store);
                history.push((kept, removed));
                thread::sleep(Duration::from_millis(5));
            }
            history
        });
        let ends_the_load = SetOnDrop(&is_over);
        faults(&|| {
            let goal = rounds.load(SeqCst) + 5;
            eventually("calls succeed", || rounds.load(SeqCst) >= goal || is_over.load(SeqCst));
        });
        drop(ends_the_load);
        load.join().unwrap()
    });
    for (kept, removed) in history {
        kept.assert_present(store);
        removed.assert_absent(store);
    }
}

#[test]
fn a_hundred_thousand_keys_outlive_their_master_and_none_is_overwritten() {
    let folder = TempDir::new().unwrap();
    let recipe = Recipe::with_file(&folder);
    let master = recipe.start();
    let _holders = ["a", "b", "c"].map(|name| hold(&recipe.address, name, &[2 * MIB; 2]));
    let store = connect(&recipe.address);
    let objects = Objects::new("k", 100_000, 24).put(&store);
    drop(master);

    let _master = recipe.start();
    let usurpers = Objects { keys: objects.keys.iter().step_by(100).cloned().collect(), ..objects.changed() };
    assert!(kinds(usurpers.try_put(&store, &PutOptions::default())).iter().all(|it| *it == Ok(Stored::Exists)));
    let newcomers = Objects::new("new", 1000, 1000).put(&store);
    let (latecomer, _mounts) = hold(&recipe.address, "d", &[MIB]);
    objects.assert_present(&latecomer);
    newcomers.assert_present(&latecomer);
    assert!(fs::metadata(recipe.file.unwrap()).unwrap().len() < 2000, "the state file has no keys in it");
}

#[test]
fn all_that_is_known_of_an_object_outlives_the_master() {
    let folder = TempDir::new().unwrap();
    let recipe = Recipe::with_file(&folder);
    let master = recipe.start();
    let _holders = ["a", "b"].map(|name| hold(&recipe.address, name, &[MIB; 2]));
    let store = connect(&recipe.address);
    let all = [
        Objects::new("hard", 2, 5000).put_with(&store, &options(|it| (it.pin, it.replicas) = (Pin::Hard, 2))),
        Objects::new("soft", 2, 5000).put_with(&store, &pinned(Pin::Soft)),
        Objects::new("empty", 1, 0).put(&store),
        Objects::new("pieces", 1, 3 * MIB).put(&store),
        Objects::new("replaced", 3, 5000).put(&store).changed().put_with(&store, &replacing()),
    ];
    let removed = Objects::new("removed", 3, 5000).put(&store).remove(&store);
    let describe = || all.iter().flat_map(|it| kinds(store.describe_many(&it.keys))).collect::<Vec<_>>();
    let (before, descriptions) = (store.status().unwrap(), describe());
    drop(master);

    let _master = recipe.start();
    removed.assert_absent(&store);
    all.iter().for_each(|objects| objects.assert_present(&store));
    let mut after = store.status().unwrap();
    // The new master has counted those gets, and the old one had seen none.
    let mounts = after.holders.iter_mut().flat_map(|holder| &mut holder.mounts);
    assert!(mounts.map(|mount| std::mem::take(&mut mount.hits)).sum::<u64>() > 0);
    assert_eq!((describe(), after.holders, after.pinned), (descriptions, before.holders, before.pinned));
    assert!(after.epoch > before.epoch);
}

#[test]
fn no_acknowledged_call_is_lost_when_the_master_is_killed_again_and_again() {
    let folder = TempDir::new().unwrap();
    let recipe = Recipe::with_file(&folder);
    let mut master = Some(recipe.start());
    let _holders = ["a", "b"].map(|name| hold(&recipe.address, name, &[8 * MIB]));
    under_load(&connect(&recipe.address), |await_progress| {
        for _ in 0..8 {
            await_progress();
            drop(master.take());
            master = Some(recipe.start());
        }
        await_progress();
    });
}

#[test]
fn a_master_that_has_lost_its_state_file_adopts_the_holders() {
    let folder = TempDir::new().unwrap();
    let recipe = Recipe::with_file(&folder);
    let master = recipe.start();
    let (store, _mounts) = hold(&recipe.address, "h", &[MIB]);
    let objects = Objects::new("k", 100, 5000).put(&store);
    drop(master);
    fs::remove_file(recipe.file.as_ref().unwrap()).unwrap();

    let master = recipe.start();
    objects.assert_present(&store);
    let objects = objects.changed().put_with(&store, &replacing());
    drop(master);
    let _master = recipe.start();
    objects.assert_present(&store);
}

#[test]
fn a_new_master_serves_hits_at_once_and_no_miss_while_a_holder_is_silent() {
    let folder = TempDir::new().unwrap();
    let recipe = Recipe { holder_timeout: Some(Duration::from_secs(600)), ..Recipe::with_file(&folder) };
    let master = recipe.start();
    let (_prompt, slow) = (hold(&recipe.address, "prompt", &[MIB]), Remote::start(&recipe.address, "slow", &[MIB]));
    let store = connect(&recipe.address);
    let [near, far] = ["prompt", "slow"].map(|holder| Objects::new(holder, 10, 5000).put_with(&store, &on(holder)));
    slow.pause();
    drop(master);

    let _master = recipe.start();
    near.assert_present(&store);
    thread::scope(|scope| {
        let get = scope.spawn(|| far.assert_present(&store));
        let put = scope.spawn(|| assert_eq!(store.put("slow/0", b"usurper").unwrap(), Stored::Exists));
        thread::sleep(Duration::from_millis(500));
        let is_waiting = store.status().unwrap().recovering && !get.is_finished() && !put.is_finished();
        slow.resume();
        assert!(is_waiting);
    });
}

#[test]
fn a_holder_that_dies_with_the_master_takes_only_its_own() {
    let folder = TempDir::new().unwrap();
    let recipe = Recipe { holder_timeout: Some(HOLDER_TIMEOUT), ..Recipe::with_file(&folder) };
    let master = recipe.start();
    let (_survivor, victim) =
        (hold(&recipe.address, "survivor", &[MIB]), Remote::start(&recipe.address, "victim", &[MIB]));
    let store = connect(&recipe.address);
    let replicated = Objects::new("replicated", 4, 4 * KIB).put_with(&store, &replicas(2));
    let split = Objects::new("split", 1, 3 * MIB / 2).put_with(&store, &pinned(Pin::Hard));
    drop((master, victim));

    let _master = recipe.start();
    split.assert_absent(&store);
    replicated.assert_present(&store);
    assert_eq!(store.status().unwrap().used, MIB as u64, "the rest of the split object may yet return");
    assert_fails(store.put("unpinned", &[0; 64 * KIB]), NoSpace, "pins");
    Objects::new("new", 1, MIB / 2).put_with(&store, &pinned(Pin::Hard)).assert_present(&store);
    assert_eq!(store.status().unwrap().pinned, MIB as u64 / 2, "its part gives way to a hard pin");
}

#[test]
fn a_master_that_is_paused_for_long_expels_nobody() {
    let recipe = Recipe { holder_timeout: Some(HOLDER_TIMEOUT), ..Recipe::in_memory() };
    let master = recipe.start();
    let (store, _mounts) = hold(&recipe.address, "h", &[MIB]);
    let objects = Objects::new("k", 10, 5000).put(&store);
    master.pause();
    thread::sleep(HOLDER_TIMEOUT + Duration::from_secs(1));
    master.resume();
    objects.assert_present(&store);
    objects.changed().put_with(&store, &replacing()).assert_present(&store);
}

#[test]
fn a_damaged_or_newer_state_file_is_refused_and_left_alone() {
    let folder = TempDir::new().unwrap();
    let recipe = Recipe::with_file(&folder);
    let (master, file) = (Master::start(recipe.options()).unwrap(), recipe.file.clone().unwrap());
    let (store, _mounts) = hold(&recipe.address, "h", &[MIB]);
    let objects = Objects::new("k", 10, 5000).put(&store);
    drop(master);

    let sound = fs::read(&file).unwrap();
    let mut newer: serde_json::Value = serde_json::from_slice(&sound).unwrap();
    *newer.get_mut("format").expect("the file says its version") = 999.into();
    let damaged = [vec![], sound[..sound.len() / 2].to_vec(), vec![0; sound.len()], vec![0xff; 9], b"{}".to_vec()];
    for (contents, culprit) in
        damaged.map(|it| (it, "master.json")).into_iter().chain([(newer.to_string().into(), "999")])
    {
        fs::write(&file, &contents).unwrap();
        assert_fails(Master::start(recipe.options()), StateFile, culprit);
        assert_eq!(fs::read(&file).unwrap(), contents);
    }
    fs::write(&file, sound).unwrap();
    let _master = Master::start(recipe.options()).unwrap();
    objects.assert_present(&store);
}

#[test]
fn a_state_file_that_is_in_use_or_cannot_be_made_is_refused() {
    let folder = TempDir::new().unwrap();
    let first = Recipe::with_file(&folder);
    let _master = first.start();
    assert_fails(Master::start(Recipe::with_file(&folder).options()), StateFile, "master.json");
    let beneath_a_file = Recipe { file: first.file.map(|file| file.join("below")), ..Recipe::in_memory() };
    assert_fails(Master::start(beneath_a_file.options()), StateFile, "below");
}

#[test]
fn by_default_each_address_has_a_state_file_under_xdg_state_home() {
    let (folder, node) = (TempDir::new().unwrap(), MasterProcess::local());
    node.call((folder.path().to_owned(), [fresh_address(), fresh_address()]), |_, (folder, addresses)| {
        // SAFETY: this process has one thread so far.
        unsafe { std::env::set_var("XDG_STATE_HOME", folder) };
        let _both = addresses.map(|address| Master::start(MasterOptions::new(address).unwrap()).unwrap());
    });
    let files = fs::read_dir(folder.path().join("polyrail")).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(files.filter(|file| file.extension().is_some_and(|it| it == "json")).count(), 2);
}
