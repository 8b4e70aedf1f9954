//! Bringing a job up: three rounds through the launcher, for hosts, then memory, then who has mapped whom.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;

use polyrail::{Card, RemoteRegion, Transport};

use crate::call::Site;
use crate::context::Context;
use crate::control::Control;
use crate::job::Job;
use crate::launcher::Launcher;
use crate::memory::{Heap, Mapping, Segment, Space, Span, Ticket, statics};
use crate::network::Network;
use crate::post::Correspondent;
use crate::settings::Settings;
use crate::steward::Steward;
use crate::team::{self, Team};

const PAGE: usize = 4096;

pub struct Prepared {
    settings: Settings,
    engine: polyrail::Settings,
    may_map: bool,
    statics: Vec<(Segment, Ticket)>,
}

/// What is best done while the process has one thread.
pub fn prepare() -> io::Result<Prepared> {
    let engine = polyrail::Settings::from_env().map_err(io::Error::other)?;
    let may_map = engine.transports.is_empty() || engine.transports.contains(&Transport::Host);
    let settings = Settings::from_env().map_err(io::Error::other)?;
    Ok(Prepared { settings, engine, may_map, statics: statics::segments(may_map).collect() })
}

/// What one PE says in a round.
type Fields = Vec<Vec<u8>>;

struct Rounds<'a> {
    launcher: &'a dyn Launcher,
    start: usize,
}

impl Rounds<'_> {
    /// Publishes our fields, and returns those of each of `pes`.
    fn exchange(&self, round: &str, ours: Fields, pes: impl Iterator<Item = usize>) -> io::Result<Vec<Fields>> {
        let (key, me) = (format!("polyrail{}{round}", self.start), self.launcher.position().0);
        let packed: Vec<_> =
            ours.iter().flat_map(|field| [&(field.len() as u32).to_le_bytes(), &field[..]].concat()).collect();
        self.launcher.publish(&key, &packed)?;
        pes.map(|pe| if pe == me { Ok(ours.clone()) } else { Ok(unpack(&self.launcher.look_up(&key, pe)?)) }).collect()
    }
}

fn unpack(mut bytes: &[u8]) -> Fields {
    let next = || {
        let (len, rest) = bytes.split_first_chunk()?;
        let field;
        (field, bytes) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        Some(field.to_vec())
    };
    std::iter::from_fn(next).collect()
}

/// Where the PEs are.
struct Layout {
    /// For each PE, the first PE on its host.
    hosts: Vec<u32>,
    on_host: Vec<usize>,
    cores_on_host: usize,
    token: String,
}

fn learn_layout(rounds: &Rounds, heap: usize) -> io::Result<Layout> {
    let (me, pes) = rounds.launcher.position();
    // As for the engine, a host is a kernel and a network namespace.
    let host = format!("{}/{}", polyrail::internal::machine_id(), std::fs::metadata("/proc/thread-self/ns/net")?.ino());
    let terms = format!("Polyrail {} and a symmetric heap of {heap} bytes", env!("CARGO_PKG_VERSION"));
    let mut token = vec![0; if me == 0 { 16 } else { 0 }];
    getrandom::fill(&mut token).map_err(|error| io::Error::other(error.to_string()))?;
    let all = rounds.exchange("hosts", vec![terms.clone().into(), host.into(), allowed_cores(), token], 0..pes)?;
    if let Some(pe) = all.iter().position(|fields| fields.len() != 4 || fields[0] != terms.as_bytes()) {
        let theirs = String::from_utf8_lossy(all[pe].first().map_or(&[], |field| field));
        return Err(io::Error::other(format!("PE {pe} has {theirs}, but this one has {terms}")));
    }
    let mut first_on_host = HashMap::new();
    let hosts: Vec<_> = (0..pes).map(|pe| *first_on_host.entry(&all[pe][1]).or_insert(pe as u32)).collect();
    let on_host: Vec<_> = (0..pes).filter(|pe| hosts[*pe] == hosts[me]).collect();
    let anyones = |at| on_host.iter().filter_map(|pe| all[*pe][2].get(at)).fold(0u8, |cores, more| cores | more);
    let cores_on_host = (0..size_of::<libc::cpu_set_t>()).map(|at| anyones(at).count_ones() as usize).sum();
    Ok(Layout { hosts, on_host, cores_on_host, token: all[0][3].iter().map(|byte| format!("{byte:02x}")).collect() })
}

/// A bit for each.
fn allowed_cores() -> Vec<u8> {
    let mut words = [0u64; size_of::<libc::cpu_set_t>() / 8];
    // SAFETY: it fills in at most that many bytes.
    unsafe { libc::sched_getaffinity(0, size_of_val(&words), words.as_mut_ptr().cast()) };
    let used = words.iter().rposition(|word| *word != 0).map_or(0, |last| last + 1);
    words[..used].iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// How to reach a PE.
struct Introduction {
    card: Card,
    control: Ticket,
    /// Its executable's outline.
    program: Vec<u8>,
    segments: Vec<(RemoteRegion, Ticket)>,
}

impl Introduction {
    fn fields(&self) -> Fields {
        let segments = self.segments.iter().flat_map(|(region, ticket)| [region.to_bytes(), ticket.to_bytes()]);
        [self.card.to_bytes(), self.control.to_bytes(), self.program.clone()].into_iter().chain(segments).collect()
    }

    fn read(fields: &Fields) -> io::Result<Self> {
        let [card, control, program, segments @ ..] = &fields[..] else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let segment =
            |[region, ticket]: &[Vec<u8>; 2]| Ok((RemoteRegion::from_bytes(region)?, Ticket::from_bytes(ticket)));
        let segments =
            segments.as_chunks().0.iter().map(segment).collect::<polyrail::Result<_>>().map_err(io::Error::other)?;
        Ok(Self {
            card: Card::from_bytes(card).map_err(io::Error::other)?,
            control: Ticket::from_bytes(control),
            program: program.clone(),
            segments,
        })
    }

    /// Keeps only the heap of a PE that runs another program, whose variables are not ours.
    fn match_with(&mut self, ours: &Self) {
        let lens = |it: &Self| it.segments.iter().map(|(region, _)| region.len()).collect::<Vec<_>>();
        if self.program != ours.program || lens(self) != lens(ours) {
            self.segments.truncate(1);
        }
    }

    /// Its control page, and each segment that is not private. The heap must not be.
    fn map(&self, rings: usize) -> io::Result<(Control, Vec<(usize, Mapping)>)> {
        let shared =
            self.segments.iter().enumerate().filter(|(at, (_, it))| *at == 0 || !matches!(it, Ticket::Private));
        let mappings = shared.map(|(segment, (region, ticket))| Ok((segment, ticket.map(region.len() as usize)?)));
        Ok((Control::of_neighbour(self.control, rings)?, mappings.collect::<io::Result<_>>()?))
    }
}

/// Makes the current job. `start` counts the times that this has been done.
pub fn start(call: Site, prepared: Prepared, launcher: &dyn Launcher, start: usize) -> io::Result<()> {
    let Prepared { settings, mut engine, may_map, statics } = prepared;
    let ((me, pes), rounds) = (launcher.position(), Rounds { launcher, start });
    let (heap_len, allocator) = (settings.heap.next_multiple_of(PAGE), engine.allocator);
    launcher.join()?;
    let Layout { hosts, on_host, cores_on_host, token } = learn_layout(&rounds, heap_len)?;
    // Only the launcher has carried it, so other users of the machine cannot write to the heap.
    if engine.token.is_none() {
        engine.token = Some(token);
        // A job always has a token, so an opt-out that was meant for other programs does not open it.
        engine.no_token = false;
    }
    let mut network = Network::start(format!("PE {me}"), engine, on_host.len() == pes).map_err(io::Error::other)?;
    let no_heap =
        |error| io::Error::other(format!("no symmetric heap (SHMEM_SYMMETRIC_SIZE, POLYRAIL_ALLOCATOR): {error}"));
    let mut segments = vec![network.allocate_heap(heap_len).map_err(no_heap)?];
    for (segment, ticket) in statics {
        network.register(segment).map_err(io::Error::other)?;
        segments.push((segment, ticket));
    }
    let (segments, tickets): (Vec<_>, Vec<_>) = segments.into_iter().unzip();
    let (control, control_file) = Control::new(on_host.len())?;
    let ours = Introduction {
        card: network.engine.card(),
        control: Ticket::for_file(control_file.as_fd()),
        program: statics::outline(),
        segments: network.descriptors().zip(tickets).collect(),
    };
    let all = rounds.exchange("memory", ours.fields(), 0..pes)?;
    let mut all = all.iter().map(Introduction::read).collect::<io::Result<Vec<_>>>()?;
    all.iter_mut().for_each(|theirs| theirs.match_with(&ours));

    // A host's PEs are near each other only if every one of them has mapped all the others.
    let neighbours = || on_host.iter().copied().enumerate().filter(|(_, pe)| *pe != me);
    let map = |(_, pe): (usize, usize)| match may_map {
        true => all[pe].map(on_host.len()).map_err(|error| format!("PE {me} cannot map PE {pe}'s heap: {error}")),
        false => Err(format!("PE {me}'s POLYRAIL_TRANSPORTS leaves out host")),
    };
    let mapped = neighbours().map(map).collect::<Result<Vec<_>, _>>();
    let obstacle = mapped.as_ref().err().map(|why| why.clone().into_bytes());
    let obstacle =
        rounds.exchange("mapped", Vec::from_iter(obstacle), on_host.iter().copied())?.into_iter().flatten().next();
    let mapped = mapped.ok().filter(|_| obstacle.is_none()).unwrap_or_default();
    let near: Vec<_> = on_host.iter().filter(|pe| obstacle.is_none() || **pe == me).map(|pe| *pe as u32).collect();

    let mut post: Vec<_> = (0..pes).map(|_| Correspondent::default()).collect();
    let (mut space, mut mappings) = (Space::new(segments, me, pes), Vec::new());
    for ((rank, pe), (control, theirs)) in neighbours().zip(mapped) {
        post[pe] = Correspondent::near(control, rank);
        for (segment, mapping) in theirs {
            let lead = network.lead(segment, all[pe].segments[segment].0.address());
            let view: Span = mapping.span().part(lead, space.segments()[segment].span.len());
            space.set_view(segment, pe, view);
            mappings.push(mapping);
        }
    }
    all.into_iter()
        .for_each(|it| network.introduce(it.card, it.segments.into_iter().map(|(region, _)| region).collect()));
    let has_far = near.len() < pes;
    let job = Job {
        me,
        pes,
        rank_on_host: on_host.partition_point(|pe| *pe < me),
        has_far,
        is_crowded: on_host.len() > cores_on_host,
        space,
        heap: Mutex::new(Heap::new(heap_len, allocator != polyrail::Allocator::Ucx)),
        post,
        control,
        default: Context::of_world(),
        own: Context::of_world(),
        contexts: Mutex::default(),
        has_unsent: false.into(),
        world: Team::predefined(team::WORLD, me, &hosts, (0..pes as u32).collect()),
        shared: Team::predefined(team::SHARED, me, &hosts, near.into()),
        hosts,
        teams: Mutex::default(),
        active_sets: Mutex::default(),
        steward: Steward::default(),
        network,
        _mappings: mappings,
    }
    .make_current();
    Steward::start(job)?;
    report(job, &settings, allocator, launcher, obstacle);
    job.barrier_all(call);
    Ok(())
}

fn report(
    job: &Job,
    settings: &Settings,
    allocator: polyrail::Allocator,
    launcher: &dyn Launcher,
    obstacle: Option<Vec<u8>>,
) {
    let (near, pes) = (job.shared.group.members.len(), job.pes);
    let obstacle = obstacle.map(|why| format!(" ({})", String::from_utf8_lossy(&why))).unwrap_or_default();
    let reach = format!("reaches {near} of {pes} PEs by loads and stores{obstacle}");
    let mut text = String::new();
    if job.me == 0 && (settings.prints_version || settings.prints_info) {
        text += concat!("Polyrail ", env!("CARGO_PKG_VERSION"), ", OpenSHMEM 1.6\n");
    }
    if job.me == 0 && settings.prints_info {
        let (heap, launcher) = (job.space.heap().len(), launcher.name());
        text += &format!(
            "  SHMEM_SYMMETRIC_SIZE  Bytes of symmetric heap on each PE, with k, m, g or t: {heap}\n  \
             POLYRAIL_ALLOCATOR    Where the heap comes from: {allocator}\n  \
             SHMEM_VERSION         If set, print the version\n  \
             SHMEM_INFO            If set, print this\n  \
             SHMEM_DEBUG           If set, each PE says how it reaches the others\n  \
             Launcher: {launcher}. PE 0 {reach}.\n"
        );
    }
    _ = io::stdout().write_all(text.as_bytes());
    if settings.debugs {
        let rails: Vec<_> =
            job.network.engine.rails().into_iter().filter(|it| it.unused.is_none()).map(|it| it.name).collect();
        _ = io::stderr().write_all(format!("polyrail: PE {}: {reach}; its rails are {rails:?}\n", job.me).as_bytes());
    }
}
