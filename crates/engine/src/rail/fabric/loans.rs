//! Lending a payload on a fabric, and reading what the peer has lent.

use std::io;
use std::time::{Duration, Instant};

use polyrail_proto::flow::Kind;
use polyrail_proto::wire::Loan;

use super::berth::{Pull, Read};
use super::device::{Device, Registered};
use super::exchange::{Exchange, Tag};
use super::library::Local;
use super::nics::Network;
use super::port::{Next, Port};
use crate::lane::Payload;
use crate::memory::copy::Span;
use crate::memory::guard;

/// Keys that one lane's peer is given at a time.
pub(super) const MOST_KEYS: usize = 4096;
/// After the peer has refused a loan, this many slices travel as messages.
const COPIED_AFTER_REFUSAL: u32 = 64;

/// After this many lanes in a row have been lost to failed reads, loans are refused for a while.
const FAILURES_BEFORE_REFUSING: u32 = 3;
const REFUSING: Duration = Duration::from_secs(5);

/// How an endpoint's reads have fared. Where only they fail, each new lane would otherwise be lost the same way.
#[derive(Default)]
pub(super) struct ReadRecord {
    failures: u32,
    refusing_until: Option<Instant>,
}

impl ReadRecord {
    pub fn note(&mut self, result: &io::Result<()>) {
        self.failures = if result.is_ok() { 0 } else { self.failures + 1 };
        if let (Err(error), FAILURES_BEFORE_REFUSING..) = (result, self.failures) {
            if self.refusing_until.replace(Instant::now() + REFUSING).is_none() {
                log::warn!("remote reads keep failing, so bytes travel as messages until one works: {error}");
            }
        } else if result.is_ok() && self.refusing_until.take().is_some() {
            log::warn!("remote reads are used again: one has succeeded");
        }
    }

    fn is_trusted(&self) -> bool {
        self.refusing_until.is_none_or(|until| Instant::now() > until)
    }
}

/// A payload's spans with their registrations, or `None` if one of its regions has been revoked.
fn register<'a>(device: &Device, payload: &'a Payload) -> Option<Vec<(Registered<'a>, &'a [Span])>> {
    payload.by_region().map(|(memory, spans)| Some((device.register(memory)?, spans))).collect()
}

/// Over TCP a library touches the memory with the CPU, and a page that is unmapped or protected could end the process.
/// Such a payload travels as messages, whose copy fails cleanly. An RDMA device uses the pages that it has pinned.
fn is_safe_for_library(device: &Device, parts: &[(Registered, &[Span])], probe: unsafe fn(&[Span]) -> bool) -> bool {
    if device.nic.network != Network::Tcp {
        return true;
    }
    let mut in_host_memory = parts.iter().filter(|(registered, _)| registered.memory.backing.medium.is_host());
    // SAFETY: the spans are host memory, and their regions are pinned.
    in_host_memory.all(|(_, spans)| unsafe { probe(spans) })
}

#[derive(Default)]
pub(super) struct Lender {
    /// Both devices can do remote reads.
    pub allowed: bool,
    refusals_seen: u32,
    copies_left: u32,
}

impl Lender {
    /// Appends a loan for each span, after queuing any key that the peer lacks. Returns whether all are lent.
    pub fn lend(&mut self, device: &Device, port: &Port, tag: Tag, payload: &Payload, loans: &mut Vec<Loan>) -> bool {
        if !self.allowed || payload.mean_span() < device.domain.traits().worth_reading {
            return false;
        }
        // Revoking such an alias would not close the key that the peer is given.
        if payload.by_region().any(|(memory, _)| memory.registered_as.is_some()) {
            return false;
        }
        let Some(parts) = register(device, payload) else { return false };
        if !is_safe_for_library(device, &parts, guard::can_read) {
            return false;
        }
        let lent = port.with(tag, Next::Stay, |exchange| {
            let Some(berth) = exchange.berths.get_mut(&tag) else { return Ok(false) };
            if std::mem::replace(&mut self.refusals_seen, berth.flow.loans_refused()) != self.refusals_seen {
                self.copies_left = COPIED_AFTER_REFUSAL;
            }
            if self.copies_left > 0 {
                self.copies_left -= 1;
                return Ok(false);
            }
            for (registered, spans) in &parts {
                let (region, base) = (registered.memory.id, registered.memory.backing.base);
                let Some(registration) = registered.get() else { return Ok(false) };
                if !berth.shown.contains(&region) {
                    if !berth.flow.has_credit() || berth.shown.len() >= MOST_KEYS {
                        return Ok(false);
                    }
                    let body = [&region.to_le_bytes(), &registration.key[..]].concat();
                    Exchange::say(&mut exchange.pool, berth, Kind::Key, &body)?;
                    berth.shown.insert(region);
                }
                let address = |span: &Span| registration.origin + (span.address - base) as u64;
                loans.extend(spans.iter().map(|span| Loan { mapping: region.into(), offset: address(span).into() }));
            }
            berth.loans.push_back(parts.iter().map(|(registered, _)| registered.memory.id).collect());
            Ok(true)
        });
        lent.unwrap_or(false)
    }
}

/// Starts the pull for the peer's next loan. Without a payload, it only returns the loan in its turn.
pub(super) fn borrow(
    device: &Device,
    port: &Port,
    tag: Tag,
    loans: &[Loan],
    payload: Option<&Payload>,
) -> io::Result<()> {
    let most_read = device.domain.traits().most_read;
    // The regions stay pinned until their reads are on record, where revoking finds them.
    let parts = payload.and_then(|payload| register(device, payload));
    let is_safe = parts.as_ref().is_none_or(|parts| is_safe_for_library(device, parts, guard::can_write));
    port.with(tag, Next::Stay, |exchange| {
        let can_read = is_safe && most_read > 0 && exchange.record.is_trusted();
        let berth = exchange.berth(tag)?;
        let (pull, before, mut loans) = (berth.first_pull + berth.pulls.len() as u64, berth.queued.len(), loans.iter());
        let mut plan = |(registered, spans): &(Registered, &[Span])| {
            let (region, descriptor) = (registered.memory.id, registered.get().filter(|_| can_read)?.descriptor);
            let on_gpu = !registered.memory.backing.medium.is_host();
            for (span, loan) in spans.iter().zip(loans.by_ref()) {
                let (key, mut rest) = (*berth.keys.get(&loan.mapping.get())?, *span);
                while rest.len > 0 {
                    let address = loan.offset.get().wrapping_add((span.len - rest.len) as u64);
                    // The odd part goes first, since only the first is likely to start on a page.
                    let into = Local { span: rest.split_front((rest.len - 1) % most_read + 1), descriptor, on_gpu };
                    berth.queued.push_back(Read { pull, region, into, key, address });
                }
            }
            Some(())
        };
        let refused = parts.iter().flatten().any(|part| plan(part).is_none());
        if refused {
            berth.queued.truncate(before);
        }
        let (reads_left, failed) = (berth.queued.len() - before, refused || parts.is_none());
        berth.pulls.push_back(Pull { reads_left, failed, refused });
        exchange.pump(tag);
        Ok(())
    })
}
