//! A relay delivers a write after its sender has given it up, as a paused switch or a middlebox can.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use polyrail::{Atomic, Card, Effect, ErrorKind};
use polyrail_lab::{alone, eventually};

use crate::support::*;

/// The next connection to send anything is to be held up.
static ARMED: AtomicBool = AtomicBool::new(false);
/// What a held connection sent before its initiator closed it, and the way to the target, still open.
static HELD: Mutex<Option<(Vec<u8>, TcpStream)>> = Mutex::new(None);

fn forward(mut from: TcpStream, mut to: TcpStream) -> io::Result<()> {
    let mut chunk = vec![0; 64 * KIB];
    while let Ok(len @ 1..) = from.read(&mut chunk) {
        if ARMED.swap(false, SeqCst) {
            chunk.truncate(len);
            let _reset = from.read_to_end(&mut chunk);
            *HELD.lock().unwrap() = Some((chunk, to));
            return Ok(());
        }
        to.write_all(&chunk[..len])?;
    }
    to.shutdown(Shutdown::Both)
}

/// A card that leads to `remote` through the relay.
fn relayed(remote: &Remote) -> Card {
    let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), remote.address.clone());
    let mut card = polyrail_proto::wire::Card::decode(&remote.card.to_bytes()).unwrap();
    card.rails.iter_mut().for_each(|rail| rail.port = listener.local_addr().unwrap().port());
    thread::spawn(move || {
        for near in listener.incoming().map(Result::unwrap) {
            let far = TcpStream::connect(&target).unwrap();
            let (mut near_copy, mut far_copy) = (near.try_clone().unwrap(), far.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut far_copy, &mut near_copy));
            thread::spawn(|| forward(near, far));
        }
    });
    Card::from_bytes(&card.encode()).unwrap()
}

fn deliver_late(keep_peer: bool) {
    let (engine, remote) = (Rail::TCP.setup().start(), Remote::local(&Rail::TCP.setup()));
    let (card, far, flag) = (relayed(&remote), remote.buffer(Memory::Caller, KIB, 2), remote.words(Memory::Memfd, 1));
    let [first, second] = [3, 4].map(|seed| Buffer::new(&engine, Memory::Caller, KIB, seed));
    let peer = engine.meet(&card).unwrap();
    peer.survey(SOON).unwrap();
    let mut batch = Direction::Write.repeated(&first, &far, 1);
    batch.set_signal(&flag, 0, Atomic::Add(1u64)).unwrap();
    ARMED.store(true, SeqCst);
    let write = peer.submit(&batch).unwrap();
    eventually("the relay has the write", || !ARMED.load(SeqCst));
    let effect = fails(ErrorKind::Cancelled, write.cancel()).effect();
    assert_ne!(effect, Effect::Partial);
    drop(write);
    let _kept = keep_peer.then_some(peer);
    thread::sleep(millis(50));

    done(Direction::Write.start(&engine.meet(&card).unwrap(), &second, &far));
    eventually("the old lane is closed", || HELD.lock().unwrap().is_some());
    let (bytes, mut target) = HELD.lock().unwrap().take().unwrap();
    assert!(bytes.len() > KIB);
    let _refused = target.write_all(&bytes);
    thread::sleep(millis(200));
    far.assert_holds(4);
    assert_eq!(flag.word(0), 0);
}

#[test]
fn a_write_delivered_after_a_later_one_succeeded_does_not_land() {
    alone(|| [true, false].into_iter().for_each(deliver_late));
}
