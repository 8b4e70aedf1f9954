//! A fabric may deliver messages in any order.

use polyrail_proto::flow::{Flow, HEADER, Kind, MAX_MESSAGE, WINDOW, tag_of};

#[derive(Default)]
struct End {
    flow: Flow,
    unsent: Vec<u8>,
    received: Vec<u8>,
    /// On their way to this end.
    coming: Vec<Vec<u8>>,
}

fn message(flow: &mut Flow, kind: Kind, body: &[u8]) -> Vec<u8> {
    [&flow.stamp(kind), body].concat()
}

/// Does one thing at random, if it can be done.
fn step(random: &mut fastrand::Rng, me: &mut End, other: &mut End) {
    match random.u32(0..8) {
        0..4 if me.flow.has_credit() && !me.unsent.is_empty() => {
            let body: Vec<_> = me.unsent.drain(..random.usize(1..9).min(me.unsent.len())).collect();
            other.coming.push(message(&mut me.flow, Kind::Bytes, &body));
        }
        4 if me.flow.owes_totals() => other.coming.push(message(&mut me.flow, Kind::Totals, &[])),
        5 if !me.coming.is_empty() => me.flow.arrive(me.coming.swap_remove(random.usize(..me.coming.len()))).unwrap(),
        6.. => {
            let Some((_, body)) = me.flow.next() else { return };
            let taken = random.usize(1..=body.len());
            me.received.extend(&body[..taken]);
            me.flow.consume(taken);
        }
        _ => {}
    }
}

#[test]
fn shuffled_messages_make_an_ordered_stream_that_never_stalls() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        // With one side silent, credit has no bytes to ride on.
        let streams = [4000, seed as usize % 2 * 3000].map(|len| (0..len).map(|_| random.u8(..)).collect::<Vec<_>>());
        let [mut near, mut far] = streams.clone().map(|unsent| End { unsent, ..End::default() });
        for _ in 0..40_000 {
            step(&mut random, &mut near, &mut far);
            step(&mut random, &mut far, &mut near);
        }
        assert!([far.received, near.received] == streams, "seed {seed}");
    }
}

#[test]
fn the_dialler_speaks_first_and_is_answered_once() {
    let (mut dialler, mut listener) = (Flow::new(true), Flow::new(false));
    dialler.far_tag = 7;
    assert!(dialler.owes_totals() && !listener.owes_totals());
    let probe = message(&mut dialler, Kind::Totals, &[]);
    assert_eq!(tag_of(&probe), Some(7));
    listener.arrive(probe).unwrap();
    assert!(listener.owes_totals() && !dialler.has_heard());
    dialler.arrive(message(&mut listener, Kind::Totals, &[])).unwrap();
    assert!(dialler.has_heard() && !dialler.owes_totals() && !listener.owes_totals());
}

#[test]
fn late_totals_do_not_take_back_returned_exports() {
    let (mut borrower, mut exporter) = (Flow::default(), Flow::default());
    let messages = [false, true].map(|refused| {
        borrower.return_export(refused);
        assert!(borrower.owes_totals());
        message(&mut borrower, Kind::Totals, &[])
    });
    messages.into_iter().rev().for_each(|message| exporter.arrive(message).unwrap());
    assert_eq!((exporter.exports_returned(), exporter.exports_refused()), (2, 1));
}

#[test]
fn messages_that_break_the_rules_are_refused() {
    let mut sender = Flow::default();
    let sent: Vec<_> = (0..=WINDOW).map(|_| message(&mut sender, Kind::Bytes, b"x")).collect();
    let mut receiver = Flow::default();
    assert!(receiver.arrive(sent[WINDOW as usize].clone()).is_err(), "beyond its credit");
    receiver.arrive(sent[1].clone()).unwrap();
    assert_eq!((receiver.next(), receiver.gap()), (None, Some(0)));
    assert!(receiver.arrive(sent[1].clone()).is_err(), "twice");
    assert!(receiver.arrive(sent[0][..HEADER - 1].to_vec()).is_err(), "cut short");
    assert!(receiver.arrive([&sent[0][..], &[0; MAX_MESSAGE]].concat()).is_err(), "too long");
    receiver.arrive(sent[0].clone()).unwrap();
    receiver.consume(1);
    assert!(Flow::default().arrive(message(&mut receiver, Kind::Totals, &[])).is_err(), "it consumed the unsent");
}
