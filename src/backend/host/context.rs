//! What all of a group's operations share: the peers, the clock and the way out.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::history::{History, OpRecord};
use super::watchdog::Deadline;
use super::wire::{Leaving, Message, Presence};
use crate::call::{Call, Note, OpKind, Quote};
use crate::error::{Error, ErrorKind, Result};
use crate::sched::{Damage, Task};
use crate::transport::Link;

/// A call, as a group hands it over.
pub(crate) struct Request {
    pub(crate) task: Task,
    pub(crate) call: Call,
    pub(crate) note: Option<Box<Note>>,
    pub(crate) deadline: Duration,
    pub(crate) cargo: Option<Arc<dyn Cargo>>,
}

/// The data of an operation that the engine only escorts, while a vendor's library moves it.
///
/// The ranks compare their calls as usual, and then confirm to each other that their device has
/// finished. An aborted device hands its peers rubbish, but its rank never confirms.
///
/// All but `conclude` are called with the engine's lock held.
pub(crate) trait Cargo: Send + Sync {
    /// Whether it moves even if the call is refused on entering, having started unchecked.
    fn moves_regardless(&self) -> bool;

    /// The call is refused, which alone is no reason to fail the group.
    fn refuse(&self);

    /// All ranks have made the same call.
    fn clear(&self);

    /// Whether the device has finished. The engine is [poked](super::Engine::poke) when it has.
    fn has_landed(&self) -> bool;

    /// Ends the task, with an error if it may not have landed.
    fn conclude(&self, task: Task, result: Result<()>);
}

/// A call that has not finished its turn.
pub(super) struct Ticket {
    /// `None` once it has a result: a refused call still takes its turn.
    pub(super) task: Option<Task>,
    pub(super) sequence: u64,
    pub(super) call: Call,
    pub(super) note: Option<Box<Note>>,
    issued: Instant,
    pub(super) deadline: Deadline,
    pub(super) cargo: Option<Arc<dyn Cargo>>,
}

impl Ticket {
    #[inline]
    pub(super) fn new(request: Request, cx: &mut Context) -> Self {
        let Request { task, call, note, deadline, cargo } = request;
        let sequence = task.node().sequence;
        cx.last_call = Some((call.kind, sequence));
        Self {
            task: Some(task),
            sequence,
            call,
            note,
            issued: cx.now(),
            deadline: Deadline::new(deadline),
            cargo,
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        self.task.as_ref().is_none_or(Task::is_ready)
    }

    pub(super) fn has_entered(&self) -> bool {
        self.deadline.entered().is_some()
    }

    /// Whether nothing is left for a device to do.
    #[inline]
    pub(super) fn has_landed(&self) -> bool {
        self.cargo.as_ref().is_none_or(|cargo| cargo.has_landed())
    }

    /// Starts the clock of a ready call, and refuses it if its input is marked.
    #[inline]
    pub(super) fn enter(&mut self, cx: &mut Context) {
        self.deadline.start(cx);
        if let Some(Err(cause)) = self.task.as_ref().map(Task::start) {
            self.refuse(cause, cx);
        }
    }

    /// Ends the call with `error`, and keeps the reason for the other ranks.
    #[cold]
    pub(super) fn refuse(&mut self, error: Error, cx: &mut Context) {
        let note = self.note.get_or_insert_default();
        note.refusal = Some(error.brief().to_owned());
        if let Some(cargo) = &self.cargo {
            note.moves_regardless = cargo.moves_regardless();
            cargo.refuse();
        }
        // What a device runs all the same still needs its escort.
        let moving = self.cargo.clone().filter(|cargo| cargo.moves_regardless());
        cx.finish(self, Outcome::Untouched(error));
        self.cargo = moving;
    }

    pub(super) fn refusal(&self) -> Option<&str> {
        self.note.as_ref()?.refusal.as_deref()
    }

    fn label(&self) -> Option<&str> {
        self.note.as_ref()?.label.as_deref()
    }

    pub(super) fn quote(&self) -> Quote<'_> {
        self.call.quote(self.sequence, self.label())
    }

    #[inline]
    pub(super) fn record(&self) -> OpRecord {
        let Self { call, sequence, issued, .. } = *self;
        let label = self.label().map(str::to_owned);
        OpRecord { call, sequence, label, issued, entered: self.deadline.entered(), finished: None }
    }
}

/// How an operation ends.
pub(super) enum Outcome {
    Succeeded,
    /// It failed without writing anything.
    Untouched(Error),
    /// It failed after it began to write.
    Spoiled(Error, Box<Damage>),
}

impl Outcome {
    pub(super) fn failed(error: Error, wrote: bool) -> Self {
        if wrote { Self::Spoiled(error, Box::new(Damage::DONE)) } else { Self::Untouched(error) }
    }

    #[inline]
    fn result(&self) -> Result<()> {
        match self {
            Self::Succeeded => Ok(()),
            Self::Untouched(error) | Self::Spoiled(error, _) => Err(error.clone()),
        }
    }
}

/// A task that has its outcome.
pub(super) struct Finished(Task, Outcome, Option<Arc<dyn Cargo>>);

impl Finished {
    #[inline]
    pub(super) fn apply(self) {
        match self {
            Self(task, outcome, Some(cargo)) => cargo.conclude(task, outcome.result()),
            Self(task, Outcome::Succeeded, None) => task.finish(Ok(())),
            Self(task, Outcome::Untouched(error), None) => task.withdraw(error),
            Self(task, Outcome::Spoiled(error, damage), None) => task.fail(error, *damage),
        }
    }
}

/// Why a peer is no longer there.
#[derive(Clone, Debug)]
pub(crate) enum Absence {
    /// It said goodbye.
    Left { how: Leaving, turn: u64 },
    /// Its process ended.
    Exited,
    /// There is no connection, and it may be alive.
    Unreachable(String),
}

impl Absence {
    /// Whether the rank is sure never to act for this group or its successor again.
    pub(crate) fn is_final(&self) -> bool {
        !matches!(self, Self::Unreachable(_) | Self::Left { how: Leaving::Recovered, .. })
    }
}

impl fmt::Display for Absence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Left { how: Leaving::Closed, .. } => f.write_str("has closed the group"),
            Self::Left { how: Leaving::Dropped, .. } => f.write_str("has dropped the group"),
            Self::Left { how: Leaving::Panicked, .. } => f.write_str("has panicked"),
            Self::Left { how: Leaving::Recovered, .. } => {
                f.write_str("has moved to a recovered group")
            }
            Self::Exited => f.write_str("has exited or was killed"),
            Self::Unreachable(why) => write!(f, "cannot be reached: {why}"),
        }
    }
}

/// One rank of the group, which may be this one.
pub(super) struct Peer {
    pub(super) link: Link,
    /// Such as `rank 2 (host node7, pid 811)`.
    pub(super) name: String,
    pub(super) absence: Option<Absence>,
    /// Whether it has sent [`Message::Ready`].
    pub(super) is_ready: bool,
    /// See [`Message::Blame`].
    pub(super) blame: Option<Error>,
    /// Its answer to the last roll call that it answered.
    pub(super) presence: Option<Presence>,
}

/// See the [module](self).
pub(super) struct Context {
    pub(super) rank: usize,
    pub(super) peers: Vec<Peer>,
    /// Tasks to finish once the engine's lock is released.
    pub(super) finished: SmallVec<[Finished; 1]>,
    pub(super) history: History,
    pub(super) last_call: Option<(OpKind, u64)>,
    /// The last collective that succeeded.
    pub(super) completed: u64,
    /// Set while the last operation to end did so because a rank had left.
    pub(super) blame: Option<Error>,
    /// No timer is due before this.
    pub(super) alarm: Option<Instant>,
    /// Whether the driver's idea of the alarm or of the control sockets is out of date.
    pub(super) driver_is_stale: bool,
    now: Option<Instant>,
}

impl Context {
    pub(super) fn new(rank: usize, peers: Vec<Peer>) -> Self {
        Self {
            rank,
            peers,
            finished: SmallVec::new(),
            history: History::default(),
            last_call: None,
            completed: 0,
            blame: None,
            alarm: None,
            driver_is_stale: true,
            now: None,
        }
    }

    /// The time, read at most once between calls of [`forget_time`](Self::forget_time).
    #[inline]
    pub(super) fn now(&mut self) -> Instant {
        *self.now.get_or_insert_with(Instant::now)
    }

    pub(super) fn forget_time(&mut self) {
        self.now = None;
    }

    /// Has the timers checked at `time`, or earlier.
    #[inline]
    pub(super) fn wake_at(&mut self, time: Instant) {
        if self.alarm.is_none_or(|alarm| time < alarm) {
            self.alarm = Some(time);
            self.driver_is_stale = true;
        }
    }

    /// Whether `time` has come. If not, the timers are checked again when it does.
    pub(super) fn is_due(&mut self, time: Instant) -> bool {
        let is_due = time <= self.now();
        if !is_due {
            self.wake_at(time);
        }
        is_due
    }

    /// Gives `ticket` its result, unless it has one.
    #[inline]
    pub(super) fn finish(&mut self, ticket: &mut Ticket, outcome: Outcome) {
        let Some(task) = ticket.task.take() else { return };
        let result = outcome.result();
        if self.blame.is_some() && result.is_ok() {
            self.set_blame(None);
        }
        let finished = Some((self.now(), result));
        self.history.push(OpRecord { finished, ..ticket.record() });
        self.finished.push(Finished(task, outcome, ticket.cargo.take()));
    }

    /// Says why this rank may give up, before its program can learn of it and exit.
    #[cold]
    pub(super) fn set_blame(&mut self, blame: Option<Error>) {
        if self.blame.as_ref().map(Error::ranks) != blame.as_ref().map(Error::ranks) {
            self.broadcast(&Message::Blame(blame.as_ref().map(Into::into)));
        }
        self.blame = blame;
    }

    /// The other ranks, starting after this one so that not everybody serves rank 0 first.
    #[inline]
    pub(super) fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, size) = (self.rank, self.peers.len());
        (rank + 1..rank + size).map(move |peer| if peer < size { peer } else { peer - size })
    }

    pub(super) fn tell(&mut self, peer: usize, message: &Message) {
        if self.peers[peer].absence.is_none() {
            self.peers[peer].link.control.send(message);
            // The message may not have fitted.
            self.driver_is_stale = true;
        }
    }

    pub(super) fn broadcast(&mut self, message: &Message) {
        self.others().for_each(|peer| self.tell(peer, message));
    }

    /// The error for `ticket`, which needs something from the absent `peers`.
    #[cold]
    pub(super) fn lost(&self, ticket: &Ticket, peers: impl IntoIterator<Item = usize>) -> Error {
        let (mut ranks, mut reasons) = (Vec::new(), Vec::new());
        for rank in peers {
            let Peer { name, absence: Some(absence), blame, .. } = &self.peers[rank] else {
                continue;
            };
            // A rank that gave up because of another is not the one at fault.
            if let Some(cause) = blame {
                ranks.extend(cause.ranks());
                reasons.push(format!("{name} {absence}, after {cause}"));
            } else {
                ranks.push(rank);
                reasons.push(format!("{name} {absence}"));
            }
        }
        Error::blaming(
            ErrorKind::PeerLost,
            ranks,
            format!("{} cannot finish: {}", ticket.quote(), reasons.join("; ")),
        )
    }

    /// The error for a peer that does not keep to the protocol.
    #[cold]
    pub(super) fn garbled(&self, peer: usize) -> Error {
        Error::blaming(
            ErrorKind::PeerLost,
            [peer],
            format!("{} sent a malformed frame", self.peers[peer].name),
        )
    }
}
