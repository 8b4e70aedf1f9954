//! Tokens, and descriptors that lie.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use polyrail::{Atomic, Effect, ErrorKind, RemoteRegion, Rights};
use polyrail_lab::alone;
use polyrail_proto::wire::{Descriptor, kind};

use super::mock::{Mock, frame};
use crate::support::*;

const TOKEN: &str = "correct horse battery staple";

fn with_token(rail: Rail, token: Option<&str>) -> Setup {
    Setup { token: token.map(str::to_owned), ..rail.setup() }
}

#[test]
fn engines_talk_only_if_both_know_the_same_token() {
    alone(|| {
        for rail in [Rail::TCP, Rail::HOST] {
            for (ours, theirs) in [(None, Some(TOKEN)), (Some("wrong"), Some(TOKEN)), (Some(TOKEN), None)] {
                let (engine, remote) = (with_token(rail, ours).start(), Remote::local(&with_token(rail, theirs)));
                let (local, far) =
                    (Buffer::new(&engine, Memory::Caller, KIB, 1), remote.buffer(Memory::Caller, KIB, 2));
                assert_names(fails(ErrorKind::Unauthorized, promptly(|| engine.connect(&remote.address))), "token");
                let peer = engine.meet(&remote.card).unwrap();
                for direction in Direction::BOTH {
                    let error =
                        fails(ErrorKind::Unauthorized, promptly(|| outcome(direction.start(&peer, &local, &far))));
                    assert_eq!(error.effect(), Effect::Untouched);
                }
                fails(ErrorKind::Unauthorized, promptly(|| outcome(peer.notify(b"let me in"))));
                fails(ErrorKind::Unauthorized, promptly(|| peer.regions()));
                local.assert_holds(1);
                far.assert_holds(2);
                assert!(remote.messages().is_empty());
            }
            let setup = with_token(rail, Some(TOKEN));
            Pair::join(&setup, Remote::local(&setup)).assert_works();
        }
    });
}

#[test]
fn the_token_is_never_sent_and_a_recorded_proof_is_useless() {
    alone(|| {
        let setup = with_token(Rail::TCP, Some(TOKEN));
        let (engine, remote) = (setup.start(), Remote::local(&setup));
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        let (relay_address, address) = (relay.local_addr().unwrap().to_string(), remote.address.clone());
        let [greeting, hello, welcome] = thread::scope(|scope| {
            scope.spawn(|| engine.connect(&relay_address).unwrap());
            let mut sides = [Mock::dial(&address), Mock::accept(&relay)];
            [0, 1, 0].map(|from| {
                let message = sides[from].message();
                sides[1 - from].send(&message);
                message
            })
        });
        for bytes in [&greeting, &hello, &welcome, &remote.card.to_bytes()] {
            assert!(!bytes.windows(TOKEN.len()).any(|window| window == TOKEN.as_bytes()));
        }

        let mut dialler = Mock::dial(&address);
        dialler.message();
        dialler.send(&[hello, frame(kind::NOTIFY, 1, b"replayed", &[])].concat());
        assert_names(String::from_utf8_lossy(&dialler.message()), "token");
        dialler.assert_hung_up();
        assert!(remote.messages().is_empty());

        thread::scope(|scope| {
            scope.spawn(|| fails(ErrorKind::Unauthorized, engine.connect(&relay_address)));
            let mut listener = Mock::accept(&relay);
            listener.send(&greeting);
            listener.message();
            listener.send(&welcome);
        });
    });
}

#[test]
fn a_request_before_the_handshake_is_not_served() {
    alone(|| {
        let remote = Remote::local(&with_token(Rail::TCP, Some(TOKEN)));
        let mut stream = TcpStream::connect(&remote.address).unwrap();
        stream.set_read_timeout(Some(SOON)).unwrap();
        stream.write_all(&frame(kind::NOTIFY, 1, b"early", &[])).unwrap();
        let ended = stream.read_to_end(&mut Vec::new());
        assert!(ended.is_ok() || ended.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionReset));
        assert!(remote.messages().is_empty());
    });
}

fn forged(region: &RemoteRegion, edit: impl FnOnce(&mut Descriptor)) -> RemoteRegion {
    let mut descriptor = Descriptor::from_bytes(&region.to_bytes()).unwrap();
    edit(&mut descriptor);
    RemoteRegion::from_bytes(&descriptor.to_bytes()).unwrap()
}

fn the_target_checks_for_itself(rail: Rail) {
    let pair = rail.pair();
    for memory in [Memory::Memfd, Memory::Caller] {
        for len in [8, MIB] {
            let (local, far) = pair.buffers(memory, len);
            let [read_only, write_only, private] = [0, 1, 2].map(|which| {
                pair.remote.adopt(pair.remote.call(
                    (memory, len, which),
                    |site, (memory, len, which): (_, _, usize)| {
                        let rights = [Rights::Read, Rights::Write, Rights::None][which];
                        site.keep(Buffer::with_rights(site.engine(), memory, len, 2, rights))
                    },
                ))
            });
            let boundless = forged(&far, |descriptor| descriptor.len = u64::MAX);
            let unknown = forged(&far, |descriptor| descriptor.id = 1 << 40);
            let open = |far: &Far| forged(far, |descriptor| descriptor.rights = Rights::ReadWrite as u32);
            let refused = |kind, direction: Direction, region: &RemoteRegion, offset| {
                let mut batch = direction.batch();
                batch.push(&local, 0, region, offset, len).unwrap();
                assert_eq!(fails(kind, outcome(pair.peer.submit(&batch))).effect(), Effect::Untouched);
                fails(kind, outcome(pair.peer.atomic(region, offset, Atomic::Add(1u64))));
            };
            for direction in Direction::BOTH {
                for offset in [len as u64, 1 << 32, u64::MAX - 7 - len as u64] {
                    refused(ErrorKind::OutOfBounds, direction, &boundless, offset);
                }
                refused(ErrorKind::UnknownRegion, direction, &unknown, 0);
                refused(ErrorKind::Denied, direction, &open(&private), 0);
            }
            refused(ErrorKind::Denied, Direction::Write, &open(&read_only), 0);
            refused(ErrorKind::Denied, Direction::Read, &open(&write_only), 0);
            local.assert_holds(1);
            [&far, &read_only, &write_only, &private].iter().for_each(|far| far.assert_holds(2));

            // A write that starts inside may land in part, but never past the end.
            fails(ErrorKind::OutOfBounds, outcome(pair.peer.write(&local, 0, &boundless, 1, len)));
            far.fill(2);
            far.assert_holds(2);
        }
    }
    assert_eq!(lane_total(&pair.peer, |lane| lane.failures), 0);
}

#[test]
fn a_forged_descriptor_gains_nothing() {
    alone(|| [Rail::TCP, Rail::HOST].into_iter().for_each(the_target_checks_for_itself));
}
