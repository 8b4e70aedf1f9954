//! A store client that lends memory. One thread follows the master, one fetches what it is told to, and one sends
//! heartbeats, so that no work of the others can pass for silence.

mod fetcher;
mod following;
mod leaving;
mod ledger;
mod lent;
mod metrics;
mod missed;
mod mount;

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use polyrail::Region;
use polyrail::internal::{Endpoint, Publication, machine_id};

pub use self::leaving::DEFAULT_DRAIN;
pub use self::ledger::{Event, Identity, Ledger, Memory};
use self::lent::Lent;
pub use self::mount::Mount;
use crate::client::Context;
use crate::net::{Link, Miss};
use crate::sync::{lock, spawn};
use crate::{Error, ErrorKind, Result, Unmounted};

/// How often a wait looks at the time.
const POLL: Duration = Duration::from_millis(50);
/// Long enough for the master to notice that the holder with our name has died.
const NAME_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Holder {
    context: Arc<Context>,
    state: Mutex<State>,
    changed: Condvar,
    /// Apart from the state, so that heartbeats need not wait for it. Whoever takes both takes this second.
    sender: Mutex<Option<Sender>>,
    /// Held by whoever closes the holder, and has the outcome afterwards.
    closing: Mutex<Option<Unmounted>>,
    /// It holds a handle to the holder, until that is closed.
    published: Mutex<Option<Publication>>,
}

struct Sender {
    link: Link,
    sent_at: Instant,
}

struct State {
    ledger: Ledger,
    lent: Lent,
    /// Why there is no master to follow.
    trouble: Option<Miss>,
    /// When the last master was lost, if none has been followed since.
    alone_since: Option<Instant>,
    /// What has been logged of the trouble, until a master is followed again.
    complaint: Option<ErrorKind>,
    progress: BTreeMap<u64, Progress>,
    /// When every drain is cut short, because the store is being closed.
    close_by: Option<Instant>,
    closed: bool,
}

#[derive(Default)]
struct Progress {
    accepted: bool,
    drained: Option<Unmounted>,
}

impl Holder {
    pub fn start(context: Arc<Context>) -> Result<Arc<Self>> {
        let (fetches, queue) = mpsc::channel();
        let lent = Lent::new(Arc::clone(&context.engine), fetches)?;
        let identity = Identity {
            name: context.name.clone(),
            machine: machine_id().to_owned(),
            stamps: lent.stamps.descriptor().to_bytes(),
            ..Identity::default()
        };
        let state = State {
            ledger: Ledger::new(identity),
            lent,
            trouble: None,
            alone_since: None,
            complaint: None,
            progress: BTreeMap::new(),
            close_by: None,
            closed: false,
        };
        let holder = Arc::new(Self {
            context,
            state: Mutex::new(state),
            changed: Condvar::new(),
            sender: Mutex::default(),
            closing: Mutex::default(),
            published: Mutex::default(),
        });
        *lock(&holder.published) = Endpoint::of(&holder.context.engine).map(|it| it.publish(Arc::clone(&holder) as _));
        let [follower, fetcher, beater] = [(); 3].map(|()| Arc::clone(&holder));
        spawn("polyrail-holder", move || follower.follow_masters())
            .and_then(|_| spawn("polyrail-fetch", move || fetcher::run(&fetcher, &queue)))
            .and_then(|_| spawn("polyrail-beat", move || beater.send_heartbeats()))
            .inspect_err(|_| _ = holder.close(Duration::ZERO))?;
        Ok(holder)
    }

    pub fn mount(self: &Arc<Self>, region: Region) -> Result<Mount> {
        let region = Arc::new(region);
        // Before the lock is taken, since registering with an RDMA device takes time in proportion to the size.
        let mounted = lent::Mounted::new(&self.context.engine, &region)?;
        let id = self.change(|state| {
            if state.close_by.is_some() {
                return Err(Error::closed());
            }
            let mount = state.lent.add(mounted);
            let id = mount.id;
            state.progress.insert(id, Progress::default());
            state.ledger.mount(mount);
            state.trouble = None;
            Ok(id)
        })?;
        self.changed.notify_all();
        let mount = Mount { holder: Arc::clone(self), id, region };
        self.await_acceptance(id)?;
        Ok(mount)
    }

    fn await_acceptance(&self, mount: u64) -> Result<()> {
        let started = Instant::now();
        let mut untroubled_at = started;
        let mut state = lock(&self.state);
        loop {
            match (state.progress.get(&mount), &state.trouble) {
                (None, _) => return Err(Error::closed()),
                (Some(progress), _) if progress.accepted => return Ok(()),
                _ if started.elapsed() > self.context.timeout.max(self.context.master_wait) => {
                    return Err(Error::new(ErrorKind::TimedOut, "the master did not take the mount in time"));
                }
                (_, None) => untroubled_at = Instant::now(),
                (_, Some(Miss { electing: true, .. })) => {}
                (_, Some(Miss { error, .. })) => {
                    let patience =
                        if error.kind() == ErrorKind::NameTaken { NAME_WAIT } else { self.context.master_wait };
                    if untroubled_at.elapsed() >= patience {
                        return Err(error.clone());
                    }
                }
            }
            state = self.pause(state, POLL);
        }
    }

    fn pause<'a>(&self, state: MutexGuard<'a, State>, time: Duration) -> MutexGuard<'a, State> {
        self.changed.wait_timeout(state, time).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Changes the state, and passes on what follows from that.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        self.pass_on(&mut state, &mut lock(&self.sender));
        result
    }

    fn pass_on(&self, state: &mut State, sender: &mut Option<Sender>) {
        while let Some((sender, message)) = sender.as_mut().and_then(|it| Some((it, state.ledger.poll()?))) {
            sender.sent_at = Instant::now();
            if sender.link.send(&message).is_err() {
                sender.link.shut_down();
                state.ledger.disconnected();
            }
        }
        while let Some(event) = state.ledger.event() {
            let refusal = |kind, why: String| Some(Miss { error: Error::new(kind, why), electing: false });
            match event {
                Event::Accepted(mount) => _ = state.progress.entry(mount).and_modify(|it| it.accepted = true),
                Event::Drained(mount, outcome) => {
                    _ = state.progress.entry(mount).and_modify(|it| it.drained = Some(outcome))
                }
                Event::Refused(why) => {
                    state.trouble = refusal(ErrorKind::Refused, format!("the master refuses the holder: {why}"));
                }
                Event::NameTaken => {
                    let why = format!("a live holder is already named {:?}", self.context.name);
                    state.trouble = refusal(ErrorKind::NameTaken, why);
                }
            }
            self.changed.notify_all();
        }
    }
}
