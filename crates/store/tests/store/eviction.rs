//! Making room, and what resists it.

use std::time::Duration;

use polyrail_lab::eventually;
use polyrail_store::{Pin, Store, Stored};

use crate::rig::*;
use crate::values::value;

/// Puts objects one at a time that nobody reads.
fn flood(store: &Store, prefix: &str, count: usize, len: usize) {
    (0..count).for_each(|number| _ = Objects::new(&format!("{prefix}{number}"), 1, len).put(store));
}

#[test]
fn a_put_into_a_full_pool_frees_what_it_needs_and_no_more() {
    let pool = Pool::new();
    let (_holder, store) = (pool.holder("h", &[4 * MIB]), pool.client());
    let small = Objects::new("small", 1024, 4 * KIB).put(&store);
    assert_eq!((pool.status().used, pool.status().evictions), (4 * MIB as u64, 0));
    Objects::new("new", 1, 200 * KIB).put(&store).assert_present(&store);
    assert_eq!((small.missing(&store).len(), pool.status().evicted_bytes), (50, 200 * KIB as u64));
}

#[test]
fn scattered_holes_take_a_large_object_without_eviction() {
    let pool = Pool::new();
    let (_holder, store) = (pool.holder("h", &[2 * MIB]), pool.client());
    let mut small = Objects::new("small", 512, 4 * KIB).put(&store);
    let removed: Vec<_> = small.keys.iter().step_by(2).cloned().collect();
    Objects { keys: removed.clone(), ..small.clone() }.remove(&store);
    small.keys.retain(|key| !removed.contains(key));
    Objects::new("large", 1, MIB).put(&store).assert_present(&store);
    small.assert_present(&store);
}

#[test]
fn space_serves_any_size_after_any_other_and_no_put_fails_under_churn() {
    let pool = Pool::new();
    let (_holders, store) = (["a", "b"].map(|name| pool.holder(name, &[15 * MIB; 2])), pool.client());
    Objects::new("tiny", 60 * MIB / (4 * KIB), 4 * KIB).put(&store);
    store.remove_matching("").unwrap();
    Objects::new("huge", 5, 12 * MIB).put(&store).assert_present(&store);
    assert_eq!(pool.status().evictions, 0);

    let mut random = fastrand::Rng::with_seed(36);
    for number in 0..400 {
        let len = if random.u8(..100) < 9 { random.usize(10 * MIB..=12 * MIB) } else { random.usize(1..=8 * KIB) };
        Objects::new(&format!("churn{number}"), 1, len).put(&store).assert_present(&store);
    }
}

#[test]
fn a_batch_larger_than_the_pool_succeeds() {
    let pool = Pool::new();
    let (_holder, store) = (pool.holder("h", &[MIB]), pool.client());
    let objects = Objects::new("k", 100, 64 * KIB).put(&store);
    assert_eq!(objects.missing(&store).len(), 100 - 16);
}

#[test]
fn what_is_used_often_outlives_a_flood_of_what_is_not() {
    let pool = Pool::new();
    let (_holder, store) = (pool.holder("h", &[100 * 4 * KIB]), pool.client());
    let (hot, cold) = (Objects::new("hot", 20, 4 * KIB).put(&store), Objects::new("cold", 20, 4 * KIB).put(&store));
    (0..4).for_each(|_| hot.assert_present(&store));
    flood(&store, "flood", 150, 4 * KIB);
    hot.assert_present(&store);
    cold.assert_absent(&store);
}

#[test]
fn asking_whether_a_key_exists_defers_its_eviction_and_asking_its_size_does_not() {
    let pool = Pool::new();
    let (_holder, store) = (pool.holder("h", &[10 * 4 * KIB]), pool.client());
    flood(&store, "old", 10, 4 * KIB);
    assert!(store.exists("old0/0").unwrap() && store.size("old1/0").is_ok());
    flood(&store, "new", 5, 4 * KIB);
    assert!(store.size("old0/0").is_ok() && store.size("old1/0").is_err());
}

#[test]
fn soft_pins_go_last_and_hard_pins_never() {
    let pool = Pool::new();
    let (_holder, store) = (pool.holder("h", &[MIB]), pool.client());
    let hard = Objects::new("hard", 4, 64 * KIB).put_with(&store, &pinned(Pin::Hard));
    let soft = Objects::new("soft", 4, 64 * KIB).put_with(&store, &pinned(Pin::Soft));
    flood(&store, "flood", 200, 64 * KIB);
    soft.assert_present(&store);

    Objects::new("large", 1, 12 * 64 * KIB).put(&store).assert_present(&store);
    soft.assert_absent(&store);
    hard.assert_present(&store);
    hard.remove(&store).assert_absent(&store);
}

#[test]
fn a_soft_pin_lapses_without_use() {
    let pool = Pool::with(|options| options.soft_pin = Duration::from_millis(200));
    let (_holder, store) = (pool.holder("h", &[8 * 4 * KIB]), pool.client());
    Objects::new("soft", 1, 4 * KIB).put_with(&store, &pinned(Pin::Soft));
    let mut round = 0;
    eventually("it is evicted", || {
        round += 1;
        flood(&store, &format!("{round}-"), 1, 4 * KIB);
        store.size("soft/0").is_err()
    });
}

#[test]
fn an_upsert_works_in_a_full_pool() {
    let pool = Pool::new();
    let (_holder, store) = (pool.holder("h", &[MIB]), pool.client());
    for generation in 0..3 {
        let bytes = value("k", generation, MIB);
        assert_eq!(put_with(&store, "k", &bytes, &replacing()).unwrap(), Stored::Written);
        assert!(store.get("k").unwrap() == bytes);
    }
}

#[test]
fn the_index_is_bounded_and_large_lookups_stay_exact_under_eviction() {
    const MOST: usize = 20_000;
    let pool = Pool::with(|options| options.max_objects = MOST);
    let (_holder, store) = (pool.holder("h", &[16 * MIB]), pool.client());
    let mut sizes = Vec::new();
    for round in 0..3 {
        let objects = Objects::new(&format!("round{round}"), MOST, 16).put(&store);
        assert!(store.size_many(&objects.keys).into_iter().all(|size| size.unwrap() == 16));
        let status = pool.status();
        assert_eq!((status.objects, status.evictions), (MOST as u64, (round * MOST) as u64));
        sizes.push(status.index_bytes as usize / MOST);
    }
    assert!(sizes.iter().all(|per_key| (50..300).contains(per_key)), "bytes for each key: {sizes:?}");
}

#[test]
fn what_exists_has_reported_goes_only_after_every_other_unpinned_object_until_its_lease_ends() {
    for (lease, is_kept) in [(Duration::from_secs(600), true), (Duration::from_millis(1), false)] {
        let pool = Pool::with(|options| options.lease = lease);
        let (store, _mounts) = pool.holder("h", &[MIB]);
        let prefix = Objects::new("prefix", 4, 64 * KIB).put(&store);
        assert!(store.exists_many(&prefix.keys).into_iter().all(Result::unwrap));
        std::thread::sleep(Duration::from_millis(200));
        flood(&store, "other", 100, 64 * KIB);
        assert_eq!(prefix.missing(&store).is_empty(), is_kept);

        let soft = Objects::new("soft", 16, 64 * KIB).put_with(&store, &pinned(Pin::Soft));
        soft.assert_present(&store);
    }
}

#[test]
fn an_upsert_keeps_the_pin_unless_it_is_given_one() {
    let pool = Pool::new();
    let (store, _mounts) = pool.holder("h", &[MIB]);
    put_with(&store, "k", b"first", &pinned(Pin::Hard)).unwrap();
    for (pin, unpin, expected) in [
        (Pin::None, false, Pin::Hard),
        (Pin::Soft, false, Pin::Soft),
        (Pin::None, false, Pin::Soft),
        (Pin::None, true, Pin::None),
    ] {
        let mut options = replacing();
        options.pin = pin;
        options.unpin = unpin;
        put_with(&store, "k", b"later", &options).unwrap();
        assert_eq!(store.describe_many(&["k"]).remove(0).unwrap().pin, expected);
    }
}

#[test]
fn an_upsert_that_evicts_its_own_earlier_value_keeps_the_pin() {
    let pool = Pool::new();
    let (store, _mounts) = pool.holder("h", &[MIB]);
    Objects::new("k", 1, 700 * KIB).put_with(&store, &pinned(Pin::Soft)).changed().put_with(&store, &replacing());
    assert_eq!(store.describe_many(&["k/0"]).remove(0).unwrap().pin, Pin::Soft);
}
