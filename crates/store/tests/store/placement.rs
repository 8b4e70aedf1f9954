//! Which holders get an object.

use std::collections::BTreeSet;

use polyrail_lab::eventually;
use polyrail_store::Store;

use crate::rig::*;

/// The one holder of each replica.
fn homes(store: &Store, key: &str) -> BTreeSet<String> {
    let replicas = holders_of(store, key);
    let homes: BTreeSet<_> = replicas.iter().flatten().cloned().collect();
    assert_eq!(homes.len(), replicas.len(), "{key} lies on {replicas:?}");
    homes
}

#[test]
fn a_holder_puts_in_its_own_memory_unless_told_otherwise() {
    let pool = Pool::new();
    let (_roomy, (store, _mounts)) = (pool.holder("roomy", &[8 * MIB]), pool.holder("local", &[MIB]));
    for (options, home) in [(options(|_| {}), "local"), (on("roomy"), "roomy")] {
        let objects = Objects::new(home, 8, 64 * KIB).put_with(&store, &options);
        objects.keys.iter().for_each(|key| assert_eq!(homes(&store, key), [home.to_owned()].into()));
    }
}

#[test]
fn a_preferred_holder_that_is_full_or_unknown_is_passed_over() {
    let pool = Pool::new();
    let (_holders, store) = ([pool.holder("small", &[256 * KIB]), pool.holder("large", &[8 * MIB])], pool.client());
    let prefer = options(|options| options.prefer = vec!["nobody".into(), "small".into()]);
    let objects = Objects::new("k", 10, 64 * KIB).put_with(&store, &prefer);
    assert_eq!(objects.keys.iter().filter(|key| homes(&store, key).contains("small")).count(), 4);
    objects.assert_present(&store);
}

#[test]
fn replicas_go_to_different_holders_and_never_to_two_mounts_of_one() {
    let pool = Pool::new();
    let _holders = [pool.holder("a", &[4 * MIB; 4]), pool.holder("b", &[MIB]), pool.holder("c", &[MIB])];
    let store = pool.client();
    for count in 1..=3 {
        let objects = Objects::new(&format!("{count}"), 10, 10_000).put_with(&store, &replicas(count));
        objects.keys.iter().for_each(|key| assert_eq!(homes(&store, key).len(), count));
        objects.assert_present(&store);
    }
}

#[test]
fn replicas_that_found_no_holder_are_made_when_one_joins() {
    let pool = Pool::new();
    let (first, store) = (pool.holder("first", &[MIB, MIB]), pool.client());
    let all = [("some", 20, 30_000), ("empty", 1, 0)];
    let all = all.map(|(prefix, count, len)| Objects::new(prefix, count, len).put_with(&store, &replicas(2)));
    assert_eq!((homes(&store, "some/0").len(), pool.status().under_replicated), (1, 21));

    let _second = pool.holder("second", &[MIB]);
    let is_doubled = |key: &String| holders_of(&store, key).len() == 2;
    eventually("all have two replicas", || all.iter().flat_map(|objects| &objects.keys).all(is_doubled));
    drop(first);
    all.iter().for_each(|objects| objects.assert_present(&store));
}

#[test]
fn a_drain_keeps_replicas_apart() {
    let pool = Pool::new();
    let ((_a, mounts), _b, store) = (pool.holder("a", &[MIB]), pool.holder("b", &[8 * MIB]), pool.client());
    let objects = Objects::new("k", 10, 50_000).put_with(&store, &replicas(2));
    let _c = pool.holder("c", &[MIB]);
    assert_eq!(polyrail_store::Mount::unmount_all(mounts).unwrap().moved, 10);
    objects.keys.iter().for_each(|key| assert_eq!(homes(&store, key), ["b".to_owned(), "c".to_owned()].into()));
}
