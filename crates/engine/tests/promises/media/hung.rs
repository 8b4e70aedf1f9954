//! A file on a disk that hangs holds up nothing else, not even on its own lanes, and breaks no promise.

#[path = "../support/hung_disk.rs"]
mod hung_disk;

use std::fs::File;

use hung_disk::HungDisk;
use polyrail::{Effect, Engine, ErrorKind, Peer, Region, Rights};
use polyrail_lab::{alone, eventually};

use crate::support::*;

const LEN: usize = 2 * MIB;

/// Two engines in this process, of which one has a file that holds pattern 2.
struct Scene {
    peer: Peer,
    file: File,
    region: Region,
    near: Engine,
    far: Engine,
}

enum Owner {
    Initiator,
    Target,
}

impl Scene {
    fn on_each_rail(owner: Owner, test: impl Fn(&Scene)) {
        for rail in [Rail::TCP, Rail::HOST] {
            let (near, far, file) = (rail.setup().start(), rail.setup().start(), new_file(LEN));
            let engine = if matches!(owner, Owner::Target) { &far } else { &near };
            let region = engine.register_file(&file, 0..LEN as u64, Rights::ReadWrite).unwrap();
            region.write_from(0, &pattern(2, LEN)).unwrap();
            let scene = Scene { peer: near.meet(&far.card()).unwrap(), file, region, near, far };
            scene.assert_the_rest_works();
            test(&scene);
        }
    }

    fn file_holds(&self, seed: u64) -> bool {
        let mut bytes = vec![0; LEN];
        self.region.read_into(0, &mut bytes).unwrap();
        bytes == pattern(seed, LEN)
    }

    /// Memory, another file and notifications all move between the same two engines.
    fn assert_the_rest_works(&self) {
        let peer = self.peer.with_timeout(SOON);
        let local = Buffer::new(&self.near, Memory::Caller, LEN, 1);
        let memory = self.far.allocate(LEN, Rights::ReadWrite).unwrap();
        let other_file = self.far.register_file(&new_file(LEN), 0..LEN as u64, Rights::ReadWrite).unwrap();
        for round in 0..3 {
            Pair::round_trip(&peer, &local, &memory.descriptor(), round);
            Pair::round_trip(&peer, &local, &other_file.descriptor(), round);
        }
        done(peer.notify(b"alive"));
        assert_eq!(next_notification(&self.far).message, b"alive");
    }
}

#[test]
fn transfers_of_a_peers_hung_file_end_at_their_deadlines_and_the_rest_goes_on() {
    alone(|| {
        Scene::on_each_rail(Owner::Target, |scene| {
            let (local, file) = (Buffer::new(&scene.near, Memory::Caller, LEN, 1), scene.region.descriptor());
            let disk = HungDisk::under(&scene.file);
            let mut batch = Direction::Write.repeated(&local, &file, 8);
            batch.set_notification(Some(b"stored")).unwrap();
            let patient = scene.peer.submit(&batch).unwrap();
            eventually("several slices are being stored at once", || disk.caught() > 1);
            scene.assert_the_rest_works();
            for direction in Direction::BOTH {
                let hasty = direction.start(&scene.peer.with_timeout(millis(400)), &local, &file);
                fails(ErrorKind::TimedOut, promptly(|| outcome(hasty)));
            }
            scene.assert_the_rest_works();
            assert!(!patient.has_ended());
            drop(disk);
            patient.wait().unwrap();
            assert_eq!(next_notification(&scene.far).message, b"stored");
            assert!(scene.file_holds(1));
        });
    });
}

#[test]
fn a_write_that_hangs_in_the_targets_disk_ends_as_unknown_and_cannot_land_on_a_later_one() {
    alone(|| {
        Scene::on_each_rail(Owner::Target, |scene| {
            let file = scene.region.descriptor();
            // At once, its lane is closed and fenced. After a while, the target has given up by itself.
            for cancel_after in [millis(0), millis(600)] {
                let [first, second] = [3, 4].map(|seed| Buffer::new(&scene.near, Memory::Caller, LEN, seed));
                let disk = HungDisk::under(&scene.file);
                let write = Direction::Write.start(&scene.peer, &first, &file).unwrap();
                eventually("it hangs", || disk.caught() > 0);
                std::thread::sleep(cancel_after);
                assert_eq!(fails(ErrorKind::Cancelled, promptly(|| write.cancel())).effect(), Effect::Unknown);
                disk.let_new_calls_pass();
                let later = Direction::Write.start(&scene.peer, &second, &file).unwrap();
                scene.assert_the_rest_works();
                assert!(later.wait_for(millis(300)).is_none(), "it succeeded under a write that is yet to land");
                drop(disk);
                later.wait().unwrap();
                assert!(scene.file_holds(4));
            }
        });
    });
}

#[test]
fn deregistering_waits_for_a_write_that_hangs() {
    alone(|| {
        Scene::on_each_rail(Owner::Target, |scene| {
            let local = Buffer::new(&scene.near, Memory::Caller, KIB, 1);
            std::thread::scope(|scope| {
                let disk = HungDisk::under(&scene.file);
                let write = Direction::Write.start(&scene.peer, &local, &scene.region.descriptor());
                eventually("it hangs", || disk.caught() > 0);
                let revoking = scope.spawn(|| scene.region.revoke().unwrap());
                std::thread::sleep(millis(500));
                scene.assert_the_rest_works();
                assert!(!revoking.is_finished());
                drop(disk);
                fails(ErrorKind::Stale, outcome(write));
            });
        });
    });
}

#[test]
fn a_write_from_our_own_hung_file_ends_at_its_deadline_and_announces_nothing() {
    alone(|| {
        Scene::on_each_rail(Owner::Initiator, |scene| {
            let far = Buffer::new(&scene.far, Memory::Caller, LEN, 1);
            for (len, deadline) in [(KIB, millis(20)), (KIB, millis(600)), (LEN, millis(600))] {
                let _disk = HungDisk::under(&scene.file);
                let mut batch = Direction::Write.batch();
                batch.push(&scene.region, 0, &far.descriptor(), 0, len).unwrap();
                batch.set_notification(Some(b"loaded")).unwrap();
                batch.set_timeout(deadline);
                fails(ErrorKind::TimedOut, promptly(|| outcome(scene.peer.submit(&batch))));
                // This also finds that its own notification is the only one.
                scene.assert_the_rest_works();
                far.assert_holds(1);
            }
        });
    });
}

#[test]
fn a_read_into_our_own_hung_file_ends_only_when_the_file_is_quiet() {
    alone(|| {
        Scene::on_each_rail(Owner::Initiator, |scene| {
            let far = Buffer::new(&scene.far, Memory::Caller, LEN, 1);
            for deadline in [millis(100), millis(600)] {
                let disk = HungDisk::under(&scene.file);
                let read = Direction::Read.start(&scene.peer.with_timeout(deadline), &scene.region, &far.descriptor());
                let read = read.unwrap();
                eventually("it hangs, or never began", || disk.caught() > 0 || read.has_ended());
                let has_begun = disk.caught() > 0;
                scene.assert_the_rest_works();
                assert_eq!(read.wait_for(deadline + millis(400)).is_none(), has_begun);
                drop(disk);
                fails(ErrorKind::TimedOut, read.wait());
                scene.region.write_from(0, &pattern(3, LEN)).unwrap();
                scene.assert_the_rest_works();
                assert!(scene.file_holds(3));
            }
        });
    });
}

#[test]
fn a_disk_that_is_slower_than_a_stall_still_finishes_its_transfers() {
    alone(|| {
        Scene::on_each_rail(Owner::Target, |scene| {
            let local = Buffer::new(&scene.near, Memory::Caller, KIB, 1);
            let _disk = HungDisk::slow(&scene.file, millis(400));
            Pair::round_trip(&scene.peer, &local, &scene.region.descriptor(), 0);
        });
    });
}

#[test]
fn copies_that_wait_for_a_hung_file_end_at_their_deadlines_and_others_go_on() {
    alone(|| {
        let (engine, file) = (Setup::loopback().start(), new_file(LEN));
        let region = engine.register_file(&file, 0..LEN as u64, Rights::ReadWrite).unwrap();
        let [local, other] = [1, 2].map(|seed| Buffer::new(&engine, Memory::Caller, LEN, seed));
        let disk = HungDisk::under(&file);
        let mut batch = Direction::Write.repeated(&local, &region.descriptor(), 1);
        let hanging = engine.copy(&batch).unwrap();
        eventually("it hangs", || disk.caught() > 0);
        batch.set_timeout(millis(100));
        let waiting = engine.copy(&batch).unwrap().wait_for(SOON).expect("it outlived its deadline");
        assert_eq!(fails(ErrorKind::TimedOut, waiting).effect(), Effect::Untouched);
        let in_memory = engine.copy(&Direction::Write.repeated(&local, &other.descriptor(), 1)).unwrap();
        in_memory.wait_for(SOON).expect("it got no thread").unwrap();
        other.assert_holds(1);
        drop(disk);
        hanging.wait().unwrap();
    });
}

#[test]
fn any_number_of_copies_of_a_hung_file_leave_threads_for_memory() {
    alone(|| {
        let (engine, file) = (Setup::loopback().start(), new_file(LEN));
        let region = engine.register_file(&file, 0..LEN as u64, Rights::ReadWrite).unwrap();
        let [local, source, other] = [1, 2, 3].map(|seed| Buffer::new(&engine, Memory::Caller, 64 * KIB, seed));
        for direction in Direction::BOTH {
            let disk = HungDisk::under(&file);
            let batch = direction.repeated(&local, &region.descriptor(), 1);
            let hanging: Vec<_> = (0..200).map(|_| engine.copy(&batch).unwrap()).collect();
            eventually("they hang", || disk.caught() > 0);
            let in_memory = engine.copy(&Direction::Write.repeated(&source, &other.descriptor(), 1)).unwrap();
            in_memory.wait_for(SOON).expect("it got no thread").unwrap();
            other.assert_holds(2);
            drop(disk);
            hanging.iter().for_each(|copy| copy.wait().unwrap());
        }
    });
}

#[test]
fn host_memory_can_be_revoked_while_a_file_in_the_same_slice_hangs() {
    alone(|| {
        Scene::on_each_rail(Owner::Target, |scene| {
            let local = Buffer::new(&scene.near, Memory::Caller, 2 * KIB, 1);
            let memory = scene.far.allocate(KIB, Rights::Read).unwrap();
            let mut batch = Direction::Read.batch();
            batch.push(&local, 0, &memory.descriptor(), 0, KIB).unwrap();
            batch.push(&local, KIB, &scene.region.descriptor(), 0, KIB).unwrap();
            std::thread::scope(|scope| {
                let disk = HungDisk::under(&scene.file);
                let _read = scene.peer.submit(&batch).unwrap();
                eventually("it hangs", || disk.caught() > 0);
                let revoking = scope.spawn(|| memory.revoke().unwrap());
                eventually("it is revoked", || revoking.is_finished());
            });
        });
    });
}

#[test]
fn a_read_that_never_got_to_store_into_our_hung_file_ends_at_its_deadline_and_leaves_it_alone() {
    alone(|| {
        Scene::on_each_rail(Owner::Initiator, |scene| {
            let far = Buffer::new(&scene.far, Memory::Caller, KIB, 1);
            let (other, room) =
                (scene.far.meet(&scene.near.card()).unwrap(), Buffer::new(&scene.far, Memory::Caller, KIB, 1));
            let disk = HungDisk::under(&scene.file);
            let loads: Vec<_> =
                (0..8).map(|_| Direction::Read.start(&other, &room, &scene.region.descriptor())).collect();
            eventually("the file's threads are taken", || disk.caught() > 1);
            let mut batch = Direction::Read.batch();
            batch.push(&scene.region, 0, &far.descriptor(), 0, KIB).unwrap();
            batch.set_timeout(millis(20));
            let read = scene.peer.submit(&batch).unwrap();
            fails(ErrorKind::TimedOut, read.wait_for(SOON).expect("it waits for the disk"));
            drop(disk);
            loads.into_iter().for_each(|load| outcome(load).unwrap());
            assert!(scene.file_holds(2));
        });
    });
}
