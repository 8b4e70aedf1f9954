//! Loans that a channel is pulling in the background. Several are under way at once, and they end in order.

use std::collections::VecDeque;
use std::io;

use polyrail_proto::wire::{Loan, Reply, Status};

use super::Payload;
use super::stream::{Stream, check_loans};
use crate::rail::Puller;

const MOST_PULLS: usize = 256;

/// Each one's request, its size, and its reply if all of it comes.
#[derive(Default)]
pub(super) struct Pulls(VecDeque<(u64, u64, Reply)>);

impl Pulls {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= MOST_PULLS
    }

    pub fn latest(&self) -> Option<u64> {
        self.0.back().map(|(id, ..)| *id)
    }

    /// Starts to fill a payload, and ends our use of it. If `reply` or the payload has failed, nothing is pulled.
    pub fn start(
        &mut self,
        puller: &mut dyn Puller,
        id: u64,
        loans: &[Loan],
        payload: &mut Payload,
        reply: Reply,
    ) -> io::Result<()> {
        check_loans(loans, payload)?;
        let reply = payload.failure.filter(|_| reply.status == Status::Ok).unwrap_or(reply);
        puller.start(loans, Some(&*payload).filter(|_| reply.status == Status::Ok))?;
        self.0.push_back((id, payload.total() as u64, reply));
        payload.clear();
        Ok(())
    }

    /// The oldest one's request and reply, once it has ended.
    pub fn finish(&mut self, stream: &mut Stream) -> io::Result<Option<(u64, Reply)>> {
        let Some(&(id, bytes, reply)) = self.0.front() else { return Ok(None) };
        let Some(whole) = stream.channel.puller().map(Puller::finish).transpose()?.flatten() else { return Ok(None) };
        self.0.pop_front();
        stream.rx.moved += bytes;
        let interrupted = Reply { status: Status::Interrupted, value: 0, touched: true, ..reply };
        Ok(Some((id, if whole || reply.status != Status::Ok { reply } else { interrupted })))
    }
}
