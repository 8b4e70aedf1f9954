//! The directory and a ledger, driven one message at a time: orders of events that a real network seldom gives, and
//! messages that no sound peer sends.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::Duration;

use polyrail_store::Version;
use polyrail_store::internal::wire::*;
use polyrail_store::internal::{Action, Config, Conn, Directory, Durable, Identity, Ledger, Memory, frame};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const HOLDER: Conn = 0;
const WRITER: Conn = 1;
const RIVAL: Conn = 2;
const POOL: u64 = 4096;
const NOW: Duration = Duration::ZERO;

/// A window's descriptor is the number of fences so far.
#[derive(Default)]
struct Windows(u8);

impl Memory for Windows {
    fn stamp(&mut self, _: u32, _: u32) {}

    fn fence(&mut self, _: u64) -> Vec<u8> {
        self.0 += 1;
        vec![self.0]
    }

    fn fetch(&mut self, _: Fetch) {}
}

fn mount(id: u64) -> MountState {
    MountState { id, len: POOL, data: Vec::new(), window: Vec::new(), drain: None }
}

struct Stage {
    directory: Directory,
    durable: Durable,
    ledger: Ledger,
    windows: Windows,
    /// While it is set, the holder's messages wait in `held`.
    is_holder_stalled: bool,
    held: VecDeque<FromMaster>,
    answers: Vec<(Conn, Vec<Site>, Response)>,
    /// How many more messages pass before one is garbled, and how.
    garbling: Option<(usize, Vec<(usize, u8)>)>,
}

impl Stage {
    fn new(garbling: Option<(usize, Vec<(usize, u8)>)>) -> Stage {
        let mut ledger = Ledger::new(Identity { name: "h".into(), stamps: vec![1], ..Identity::default() });
        ledger.mount(mount(1));
        let mut stage = Stage {
            directory: Directory::new(Config::default(), Durable::default(), false, NOW),
            durable: Durable::default(),
            ledger,
            windows: Windows::default(),
            is_holder_stalled: false,
            held: VecDeque::new(),
            answers: Vec::new(),
            garbling,
        };
        stage.start_master();
        stage
    }

    fn start_master(&mut self) {
        self.durable.epoch += 1;
        self.directory = Directory::new(Config::default(), self.durable.clone(), false, NOW);
        self.ledger.connected();
        [WRITER, RIVAL]
            .into_iter()
            .for_each(|conn| self.send(conn, ToMaster::Open { channel: conn, knows_others: false }));
    }

    /// Takes a message through its bytes. `None`: they no longer decode.
    fn carry<T: serde::Serialize + serde::de::DeserializeOwned>(&mut self, message: T) -> Option<T> {
        let mut bytes = Vec::new();
        frame::encode(&message, &mut bytes);
        let body = &mut bytes[4..];
        match self.garbling.take() {
            Some((0, changes)) => changes.into_iter().for_each(|(at, byte)| body[at % body.len()] = byte),
            later => self.garbling = later.map(|(left, changes)| (left - 1, changes)),
        }
        frame::decode(body).ok()
    }

    fn deliver(&mut self, conn: Conn, message: ToMaster) {
        match self.carry(message) {
            Some(message) => self.directory.receive(NOW, conn, message),
            None => self.directory.closed(NOW, conn),
        }
        self.directory.check();
    }

    fn send(&mut self, conn: Conn, message: ToMaster) {
        self.deliver(conn, message);
        self.settle();
    }

    fn settle(&mut self) {
        loop {
            match self.directory.poll() {
                Some(Action::Send(HOLDER, message)) => self.held.push_back(message),
                Some(Action::Send(conn, FromMaster::Answer { sites, response, .. })) => {
                    self.answers.push((conn, sites, response))
                }
                Some(Action::Persist(revision, durable)) => {
                    self.durable = durable;
                    self.directory.persisted(NOW, revision);
                }
                Some(_) => {}
                None if self.is_holder_stalled => return,
                None => match (self.ledger.poll(), self.held.is_empty()) {
                    (Some(message), _) => self.deliver(HOLDER, message),
                    (None, true) => return,
                    (None, false) => {
                        let message = self.held.pop_front().and_then(|message| self.carry(message));
                        if !message.is_some_and(|message| self.ledger.receive(message, &mut self.windows)) {
                            self.ledger.disconnected();
                        }
                    }
                },
            }
        }
    }

    fn ask(&mut self, conn: Conn, request: Request) -> Option<Response> {
        self.send(conn, ToMaster::Ask(request));
        self.answers.pop().map(|(.., response)| response)
    }

    /// Returns the ticket, if it is given at once.
    fn reserve(&mut self, conn: Conn, key: &str, size: u64) -> Option<u64> {
        let placement = Placement { replicas: 1, replace: true, ..Placement::default() };
        match self.ask(conn, Request::Reserve { objects: vec![(key.into(), size)], placement })? {
            Response::Reserved(reserved) => Some(reserved.first()?.as_ref().ok()?.ticket),
            _ => None,
        }
    }

    fn commit(&mut self, conn: Conn, ticket: u64, written: Written) -> Option<Response> {
        self.ask(conn, Request::Commit(vec![(ticket, written)]))
    }

    fn put(&mut self, key: &str, size: u64) {
        if let Some(ticket) = self.reserve(WRITER, key, size) {
            self.commit(WRITER, ticket, Written::Wholly);
        }
    }
}

#[test]
fn space_that_may_still_be_written_is_given_out_only_behind_a_fence() {
    let endings: [fn(&mut Stage, u64); 3] = [
        |stage, ticket| _ = stage.commit(WRITER, ticket, Written::Unknown),
        |stage, _| stage.directory.closed(NOW, WRITER),
        |stage, _| stage.send(9, ToMaster::Open { channel: WRITER, knows_others: false }),
    ];
    for end in endings {
        let mut stage = Stage::new(None);
        let (ticket, old_window) = (stage.reserve(WRITER, "late", POOL).unwrap(), stage.windows.0);
        stage.is_holder_stalled = true;
        end(&mut stage, ticket);
        assert_eq!(stage.reserve(RIVAL, "heir", POOL), None, "the old window is still open");

        stage.is_holder_stalled = false;
        stage.settle();
        let (conn, sites, response) = stage.answers.pop().unwrap();
        assert!(conn == RIVAL && matches!(&response, Response::Reserved(all) if all[0].is_ok()), "{response:?}");
        assert_eq!(sites[0].window, [old_window + 1]);
    }
}

#[test]
fn space_that_is_quiet_needs_no_fence() {
    let mut stage = Stage::new(None);
    let ticket = stage.reserve(WRITER, "failed", POOL).unwrap();
    stage.is_holder_stalled = true;
    stage.commit(WRITER, ticket, Written::Quiet);
    assert!(stage.reserve(RIVAL, "heir", POOL).is_some());
}

/// An object on a draining mount, whose fetch to another mount is under way.
fn amid_a_move() -> Stage {
    let mut stage = Stage::new(None);
    stage.put("k", 100);
    stage.ledger.mount(mount(2));
    stage.ledger.drain(&[1]);
    stage.settle();
    assert_eq!(stage.directory.status().reserved, 128);
    stage
}

#[test]
fn a_fetch_whose_holder_lost_its_connection_is_fenced() {
    let mut stage = amid_a_move();
    let fences = stage.windows.0;
    stage.directory.closed(NOW, HOLDER);
    stage.ledger.connected();
    stage.settle();
    assert_eq!(stage.windows.0, fences + 1);
}

#[test]
fn a_move_drops_the_old_piece_only_once_the_new_one_is_recorded() {
    let mut stage = amid_a_move();
    stage.is_holder_stalled = true;
    stage.send(HOLDER, ToMaster::Fetched { task: 1, whole: true });
    assert_eq!(stage.directory.status().pieces, 2);
    stage.is_holder_stalled = false;
    stage.settle();
    assert_eq!(stage.ledger.records().map(|record| record.mount).collect::<Vec<_>>(), [2]);
}

#[test]
fn a_ticket_commits_once_and_only_for_its_owner() {
    let mut stage = Stage::new(None);
    let (ticket, again) = (stage.reserve(WRITER, "k", 100).unwrap(), Err(Refusal::Again));
    assert_eq!(stage.commit(RIVAL, ticket, Written::Wholly), Some(Response::Done(vec![again])));
    let twice = Request::Commit(vec![(ticket, Written::Wholly); 2]);
    assert_eq!(stage.ask(WRITER, twice), Some(Response::Done(vec![Ok(()), again])));
    stage.ask(RIVAL, Request::Remove(vec!["k".into()]));
    assert_eq!(stage.commit(WRITER, ticket, Written::Wholly), Some(Response::Done(vec![again])));
    assert_eq!((stage.directory.status().puts, stage.ledger.records().count()), (1, 0));
}

#[test]
fn a_holder_refuses_a_master_of_an_earlier_epoch() {
    let mut stage = Stage::new(None);
    stage.start_master();
    stage.put("k", 100);
    let session = Version { epoch: stage.durable.epoch - 1, sequence: 1 << 20 };
    let membership = Membership { cluster: 0, member: stage.durable.members[0].id, session };
    for report in [false, true] {
        stage.ledger.connected();
        stage.ledger.poll();
        assert!(!stage.ledger.receive(FromMaster::Welcome { membership, report }, &mut stage.windows));
        let drop = FromMaster::Commands { before: 0, commands: vec![Command::Drop { slot: 0 }; 9] };
        assert!(!stage.ledger.receive(drop, &mut stage.windows));
    }
    assert_eq!(stage.ledger.records().count(), 1);
}

#[test]
fn replicas_are_apart_only_if_their_machines_are() {
    let mut stage = Stage::new(None);
    // The first has the most room and an address of its own, but shares the machine of the stage's holder.
    for (conn, machine, len) in [(10, "", 4 * POOL), (11, "elsewhere", POOL)] {
        let (name, host) = (format!("h{conn}"), if conn == 10 { "10.0.0.2" } else { "" }.into());
        let identity = Identity { name, host, machine: machine.into(), stamps: vec![conn as u8], card: Vec::new() };
        let mut ledger = Ledger::new(identity);
        ledger.connected();
        stage.send(conn, ledger.poll().unwrap());
        stage.send(conn, ToMaster::Mounts(vec![MountState { len, ..mount(1) }]));
        stage.send(conn, ToMaster::Reported { last_stamp: 0 });
    }
    let placement = Placement { replicas: 2, prefer: vec!["h".into()], ..Placement::default() };
    stage.send(WRITER, ToMaster::Ask(Request::Reserve { objects: vec![("k".into(), 100)], placement }));
    let (_, sites, _) = stage.answers.pop().unwrap();
    assert_eq!(sites.iter().map(|site| &site.holder).collect::<Vec<_>>(), ["h", "h11"]);
}

#[test]
fn a_request_with_too_many_keys_is_refused_as_it_is_decoded() {
    let requests: [fn(usize) -> Request; 5] = [
        |count| Request::Remove(vec![String::new(); count]),
        |count| Request::Sizes { keys: vec![String::new(); count], refresh: false },
        |count| Request::Locate { keys: vec![String::new(); count], hit: false },
        |count| Request::Commit(vec![(0, Written::Quiet); count]),
        |count| Request::Reserve { objects: vec![(String::new(), 0); count], placement: Placement::default() },
    ];
    for request in requests {
        for (count, is_taken) in [(4096, true), (4097, false)] {
            let mut bytes = Vec::new();
            frame::encode(&request(count), &mut bytes);
            assert_eq!(frame::decode::<Request>(&bytes[4..]).ok(), is_taken.then(|| request(count)));
        }
    }
}

/// Sends every kind of message at least once.
fn converse(stage: &mut Stage) {
    let keys = || ["a", "b", "split", "absent"].map(String::from).to_vec();
    stage.ledger.mount(mount(2));
    stage.settle();
    [("a", 0), ("b", 100), ("b", 200), ("split", POOL + 1000)].into_iter().for_each(|(key, size)| stage.put(key, size));
    stage.start_master();
    stage.ask(WRITER, Request::Sizes { keys: keys(), refresh: true });
    stage.ask(WRITER, Request::Locate { keys: keys(), hit: true });
    stage.ask(RIVAL, Request::Scan { pattern: "a|b".into(), from: None, remove: false });
    stage.ledger.drain(&[2]);
    stage.settle();
    (1..4).for_each(|task| stage.ledger.fetched(task, true));
    stage.put("evicts", POOL);
    stage.ask(RIVAL, Request::Remove(keys()));
    stage.ask(RIVAL, Request::Status);
    stage.directory.tick(Duration::from_secs(1));
    stage.ledger.leave(&mut stage.windows);
    stage.settle();
}

/// How many messages the conversation has when none is garbled.
static MESSAGES: LazyLock<usize> = LazyLock::new(|| {
    let mut stage = Stage::new(Some((usize::MAX, Vec::new())));
    converse(&mut stage);
    let status = stage.directory.status();
    assert_eq!((status.hits, status.puts, status.holders.len()), (3, 1, 0), "it did not run its course");
    usize::MAX - stage.garbling.unwrap().0
});

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_garbled_message_leaves_the_directory_consistent(
        message in 0..*MESSAGES,
        changes in prop::collection::vec((0..200usize, prop_oneof![0..4u8, 0..128u8, any::<u8>()]), 1..4),
    ) {
        converse(&mut Stage::new(Some((message, changes))));
    }

    #[test]
    fn frames_come_out_whole_however_the_stream_is_cut(
        sizes in prop::collection::vec(0..9000usize, 1..5),
        cuts in prop::collection::vec(1..6000usize, 1..5),
    ) {
        let texts: Vec<_> = sizes.iter().zip(["a", "b", "c", "d"]).map(|(size, letter)| letter.repeat(*size)).collect();
        let (mut stream, mut incoming, mut taken) = (Vec::new(), frame::Incoming::default(), Vec::new());
        texts.iter().for_each(|text| frame::encode(text, &mut stream));
        let (mut rest, mut cuts) = (&stream[..], cuts.iter().cycle());
        while incoming.fill(std::io::Read::take(&mut rest, *cuts.next().unwrap() as u64)).is_ok() {
            while let Some(body) = incoming.take(10_000).unwrap() {
                taken.push(frame::decode::<String>(body).unwrap());
            }
        }
        prop_assert_eq!(taken, texts);
    }
}
