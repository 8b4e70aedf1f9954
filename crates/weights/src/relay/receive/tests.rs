//! A receiver whose job has little room, as a pull has.

use std::net::TcpListener;

use polyrail::{Region, RemoteRegion, Rights, Settings, Transport};

use super::*;
use crate::net::node::Running;

const TIMEOUT: Duration = Duration::from_secs(2);
const CHUNKS: u8 = 40;
const SLOTS: u64 = 8;

/// Chunks of one byte, which pass through a few slots. None of those comes free before `stalled_until`.
struct Narrow {
    from: Vec<RemoteRegion>,
    holders: Vec<usize>,
    to: Region,
    landed: u64,
    stalled_until: Instant,
}

impl Job for Narrow {
    fn chunks(&self) -> u64 {
        CHUNKS.into()
    }

    fn need(&self, _chunk: u64) -> Need {
        Need::Read
    }

    fn room(&self) -> u64 {
        self.landed + SLOTS
    }

    fn holders(&self, _chunk: u64) -> &[usize] {
        &self.holders
    }

    fn feed(&self, upstream: Upstream) -> Feed {
        let Upstream::Source(source) = upstream else { unreachable!("there is no chain") };
        Feed::Ready([self.from[source].clone()].into())
    }

    fn add(&self, batch: &mut Batch, chunk: u64, _upstream: Upstream, at: Location) -> Result<()> {
        assert!(chunk < self.room());
        batch.push(&self.to, chunk as usize, &at.regions[0], chunk, 1)?;
        Ok(())
    }

    fn landed(&mut self, end: u64) -> Result<u64> {
        if Instant::now() >= self.stalled_until {
            self.landed = end;
        }
        Ok(self.landed)
    }
}

fn start_node() -> Running {
    let mut settings = Settings::default();
    (settings.timeout, settings.transports) = (TIMEOUT, vec![Transport::Tcp]);
    Node::start(settings, Some("127.0.0.1"), true).unwrap()
}

/// Reads every chunk from `count` sources, of which all but the first have fallen silent.
fn receive_all(count: usize, stall: Duration) {
    let (Running(node), bytes) = (&start_node(), Vec::from_iter(1..=CHUNKS));
    let sources: Vec<Running> = (0..count).map(|_| start_node()).collect();
    let serve = |source: &Running| source.0.engine.register(bytes.clone(), Rights::Read).unwrap();
    let served: Vec<Region> = sources.iter().map(serve).collect();
    served.iter().for_each(|region| region.set_label("chunks").unwrap());
    let peers: Vec<Peer> = sources.iter().map(|source| node.engine.meet(&source.0.engine.card()).unwrap()).collect();
    let mut job = Narrow {
        from: peers.iter().map(|peer| peer.region("chunks").unwrap()).collect(),
        holders: (0..count).collect(),
        to: node.engine.register(vec![0; bytes.len()], Rights::None).unwrap(),
        landed: 0,
        stalled_until: Instant::now() + stall,
    };
    let silence = |Running(source): &Running| {
        let address = source.engine.address();
        source.engine.close();
        TcpListener::bind(address).unwrap()
    };
    let _unanswered: Vec<TcpListener> = sources[1..].iter().map(silence).collect();

    let give_up = Instant::now() + 10 * TIMEOUT;
    let mut check = || if Instant::now() < give_up { Ok(()) } else { Err(Error::interrupted()) };
    Receiver::new(node, &peers, None, &mut job, &mut Tally::default()).run(&mut check).unwrap();
    assert_eq!(job.to.into_vec().unwrap(), bytes);
}

#[test]
fn a_stalled_disk_is_not_overrun_and_is_not_taken_for_a_silent_source() {
    receive_all(1, TIMEOUT * 3 / 2);
}

#[test]
fn the_chunks_of_a_lost_source_never_queue_behind_those_that_have_no_room() {
    receive_all(2, Duration::ZERO);
}
