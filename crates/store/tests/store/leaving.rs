//! Holders that leave in good order take no object with them that there is room for.

use std::thread;
use std::time::Duration;

use polyrail::Transport;
use polyrail_lab::{Lab, Layout, UNSHAPED, eventually};
use polyrail_store::{Mount, Pin, Store};

use crate::rig::*;

#[test]
fn every_way_out_moves_the_objects_first() {
    let ways: [fn(Store, Vec<Mount>); 4] = [
        |store, _mounts| store.close(),
        |store, _mounts| drop(store),
        |_store, mounts| drop(mounts),
        |_store, mut mounts| assert_eq!(mounts.remove(0).unmount_within(Duration::MAX).unwrap().moved, 50),
    ];
    let pool = Pool::new();
    let (_staying, client) = (pool.holder("staying", &[MIB]), pool.client());
    for (index, leave) in ways.into_iter().enumerate() {
        let (store, mounts) = pool.holder("leaving", &[MIB]);
        let objects = Objects::new(&format!("way{index}"), 50, 1000).put_with(&client, &on("leaving"));
        leave(store, mounts);
        objects.assert_present(&client);
    }
}

#[test]
fn leaving_without_a_drain_moves_nothing_and_counts_it() {
    let pool = Pool::new();
    let (store, _mounts) = pool.holder("leaving", &[MIB]);
    let hard = Objects::new("hard", 2, 1000).put_with(&store, &pinned(Pin::Hard));
    let plain = Objects::new("plain", 3, 1000).put(&store);
    let (staying, _room) = pool.holder("staying", &[MIB]);
    let outcome = store.close_within(Duration::ZERO);
    assert_eq!((outcome.moved, outcome.lost, outcome.lost_pinned, outcome.stranded_pinned), (0, 5, 2, 2));
    [hard, plain].iter().for_each(|objects| objects.assert_absent(&staying));
    assert_eq!(pool.status().lost_in_drains, 5);
}

#[test]
fn in_a_full_pool_pinned_and_hot_objects_evict_colder_ones_and_no_others() {
    let pool = Pool::new();
    let (store, _room) = pool.holder("staying", &[MIB]);
    let [cold, warm] = ["cold", "warm"].map(|prefix| Objects::new(prefix, 8, 64 * KIB).put(&store));
    let (leaving, _mounts) = pool.holder("leaving", &[MIB]);
    let hard = Objects::new("hard", 4, 64 * KIB).put_with(&leaving, &pinned(Pin::Hard));
    let [hot, unread] = ["hot", "unread"].map(|prefix| Objects::new(prefix, 4, 64 * KIB).put(&leaving));
    for _ in 0..3 {
        [&warm, &hot].into_iter().for_each(|objects| objects.assert_present(&store));
    }
    let outcome = leaving.close_within(Duration::from_secs(60));
    assert_eq!((outcome.moved, outcome.lost, outcome.lost_pinned), (8, 4, 0));
    [hard, hot, warm].iter().for_each(|objects| objects.assert_present(&store));
    [cold, unread].iter().for_each(|objects| objects.assert_absent(&store));
}

#[test]
fn holders_that_stop_together_move_each_object_once_at_most_and_then_go() {
    let pool = Pool::new();
    let holders = ["a", "b"].map(|name| pool.holder(name, &[4 * MIB]));
    holders.iter().for_each(|(store, _)| _ = Objects::new(store.name(), 20, 64 * KIB).put(store));
    let outcomes = thread::scope(|scope| {
        let closing = holders.each_ref().map(|(store, _)| scope.spawn(|| store.close_within(Duration::from_secs(600))));
        closing.map(|closing| closing.join().unwrap())
    });
    assert!(outcomes.iter().all(|outcome| outcome.moved <= 20), "{outcomes:?}");
    assert_eq!(outcomes.iter().map(|outcome| outcome.lost).sum::<u64>(), 40);
}

#[test]
fn a_rolling_restart_loses_nothing() {
    let pool = Pool::new();
    let names = ["a", "b", "c", "d"];
    let (mut holders, store) = (names.map(|name| pool.holder(name, &[4 * MIB])), pool.client());
    let objects = Objects::new("k", 128, 64 * KIB).put(&store);
    for (holder, name) in holders.iter_mut().zip(names) {
        holder.0.close();
        *holder = pool.holder(name, &[4 * MIB]);
    }
    objects.assert_present(&store);
}

#[test]
fn a_drain_that_is_cut_short_keeps_the_pinned_objects_that_the_link_carried() {
    let Some(mut lab) = Lab::new() else { return };
    let hosts = [lab.host(Layout::Routed, &[40]), lab.host(Layout::Routed, &[UNSHAPED])];
    let (_master, address) = master_on(&hosts[1]);
    let leaving = Remote::start_on(&hosts[0], &address, "leaving", 64 * MIB);
    let all = leaving.call((), |remote, ()| {
        let plain = Objects::new("plain", 200, 256 * KIB).put(remote.store());
        [plain, Objects::new("hard", 4, 256 * KIB).put_with(remote.store(), &pinned(Pin::Hard))]
    });
    let staying = Remote::start_on(&hosts[1], &address, "staying", 64 * MIB);
    let lost = leaving.call((), |remote, ()| remote.store().close_within(Duration::from_secs(3)).lost);
    staying.call((all, lost), |remote, ([plain, hard], lost)| {
        hard.assert_present(remote.store());
        let missing = plain.missing(remote.store()).len() as u64;
        assert!(0 < missing && missing <= lost && lost < 200, "{missing} are missing, and {lost} were reported");
    });
}

#[test]
fn what_has_no_other_replica_gets_the_room_first() {
    let pool = Pool::new();
    let ((leaving, _mounts), (store, _full)) = (pool.holder("leaving", &[2 * MIB]), pool.holder("full", &[MIB]));
    let twice = options(|it| (it.pin, it.replicas) = (Pin::Hard, 2));
    let spare = Objects::new("spare", 32, 32 * KIB).put_with(&store, &twice);
    let sole = Objects::new("sole", 16, 64 * KIB).put_with(&leaving, &pinned(Pin::Hard));
    let _room = pool.holder("room", &[MIB]);
    assert_eq!(leaving.close_within(Duration::from_secs(60)).lost, 0);
    [sole, spare].iter().for_each(|objects| objects.assert_present(&store));
}

#[test]
fn a_drain_turns_from_a_holder_that_cannot_reach_it() {
    let pool = Pool::new();
    let leaving = builder(&pool.address).settings(over_tcp()).connect().unwrap();
    let _mount = leaving.mount(MIB).unwrap();
    let objects = Objects::new("k", 8, 64 * KIB).put(&leaving);
    let _roomiest = Remote::start_over(Transport::Host, &pool.address, &[16 * MIB]);
    let (store, _room) = pool.holder("reachable", &[MIB]);
    assert_eq!(leaving.close_within(Duration::from_secs(60)).lost, 0);
    objects.assert_present(&store);
}

#[test]
fn pinned_objects_and_their_parts_wait_for_a_paused_holder_or_move_without_it() {
    let pool = Pool::with(|options| options.holder_timeout = HOLDER_TIMEOUT);
    let ((leaving, _mounts), paused) =
        (pool.holder("leaving", &[2 * MIB]), Remote::start(&pool.address, "paused", &[2 * MIB]));
    let whole = Objects::new("whole", 1, MIB / 2).put_with(&leaving, &pinned(Pin::Hard));
    let split = Objects::new("split", 1, 2 * MIB + 4096).put_with(&leaving, &pinned(Pin::Hard));
    paused.pause();
    eventually("it is expelled", || pool.status().absent_holders == 1);
    let (store, _little_room) = pool.holder("small", &[8192]);
    thread::scope(|scope| {
        let closing = scope.spawn(|| leaving.close_within(Duration::from_secs(60)));
        eventually("the part has moved", || pool.status().holders[1].mounts[0].used == 4096);
        let _more_room = store.mount(MIB).unwrap();
        assert_eq!(closing.join().unwrap().lost, 0);
        paused.resume();
        eventually("it is back", || split.missing(&store).is_empty());
        whole.assert_present(&store);
    });
}

#[test]
fn a_drain_on_a_slow_link_evicts_only_for_what_it_brings_and_skips_a_holder_that_stops_too() {
    let Some(mut lab) = Lab::new() else { return };
    let hosts = [lab.host(Layout::Routed, &[40]), lab.host(Layout::Routed, &[UNSHAPED])];
    let (_master, address) = master_on(&hosts[1]);
    let staying = Remote::start_on(&hosts[1], &address, "staying", 64 * MIB);
    let cold = staying.call((), |remote, ()| Objects::new("cold", 256, 256 * KIB).put(remote.store()));
    let leaving = Remote::start_on(&hosts[0], &address, "leaving", 64 * MIB);
    let hot = leaving.call((), |remote, ()| Objects::new("hot", 256, 256 * KIB).put(remote.store()));
    let stopping = Remote::start_on(&hosts[1], &address, "stopping", 128 * MIB);
    let closing = leaving.start((), |remote, ()| _ = remote.store().close_within(Duration::from_secs(4)));
    thread::sleep(Duration::from_millis(500));
    let passed_on = stopping.call((), |remote, ()| remote.store().close_within(Duration::from_secs(60)).moved);
    closing.wait();
    staying.call((cold, hot, passed_on), |remote, (cold, hot, passed_on)| {
        let [cold, hot] = [cold, hot].map(|objects| 256 - objects.missing(remote.store()).len() as u64);
        assert!(hot > passed_on && cold + hot > 220, "{cold} cold and {hot} hot, of which {passed_on} were passed on");
    });
}
