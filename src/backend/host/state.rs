//! All that one rank knows about one group: how it fails, and how the rank leaves it.

use std::time::{Duration, Instant};

use futures::channel::oneshot;

use super::collectives::Collectives;
use super::context::{Absence, Context, Outcome, Peer, Request, Ticket};
use super::election::{Contact, Election, Survivor};
use super::express::Express;
use super::history::{CAPACITY, OpRecord};
use super::mailbox::Mailbox;
use super::watchdog::Watchdog;
use super::wire::{Leaving, Message, Presence};
use crate::error::{Error, ErrorKind, Result};
use crate::plan::{Layout, Plan};
use crate::sched::Node;
use crate::transport::{Hangup, Remains};

/// How long a broken lane waits for the control socket to say why.
const EXPLANATION_TIME: Duration = Duration::from_secs(1);

pub(super) struct State {
    pub(super) cx: Context,
    collectives: Collectives,
    mailboxes: Vec<Mailbox>,
    /// False only if no mailbox is active.
    has_mail: bool,
    /// Sends and receives that have become ready since the last step.
    entering: Vec<u64>,
    has_absences: bool,
    watchdog: Watchdog,
    /// When a lane to a rank that has not gone was first seen broken.
    broken_since: Option<Instant>,
    election: Election,
    recovery: Option<oneshot::Sender<Result<Vec<Survivor>>>>,
    /// The first cause. Once set, nothing touches the lanes again.
    pub(super) failure: Option<Error>,
    /// A failure that has yet to be logged, outside the lock.
    pub(super) unlogged: Option<Error>,
    pub(super) has_left: bool,
    /// Set by fault injection: the rank neither acts nor answers.
    pub(super) is_paused: bool,
}

impl State {
    pub(super) fn new(rank: usize, layout: Layout, peers: Vec<Peer>) -> Self {
        let mut cx = Context::new(rank, peers);
        cx.broadcast(&Message::Ready);
        Self {
            has_absences: cx.peers.iter().any(|peer| peer.absence.is_some()),
            cx,
            collectives: Collectives::new(rank, layout),
            mailboxes: (0..layout.size).map(|peer| Mailbox::new(peer, layout.piece())).collect(),
            has_mail: false,
            entering: Vec::new(),
            watchdog: Watchdog::default(),
            broken_since: None,
            election: Election::new(rank, layout.size),
            recovery: None,
            failure: None,
            unlogged: None,
            has_left: false,
            is_paused: false,
        }
    }

    /// Runs `action` unless the group has failed, and fails the group if it does.
    #[inline]
    fn attempt(&mut self, action: impl FnOnce(&mut Self) -> Result<()>) {
        if self.failure.is_none()
            && let Err(cause) = action(self)
        {
            self.fail(cause);
        }
    }

    /// A ticket for `request`, unless the group has failed.
    #[inline]
    fn admit(&mut self, request: Request) -> Option<Ticket> {
        let mut ticket = Ticket::new(request, &mut self.cx);
        let Some(cause) = &self.failure else { return Some(ticket) };
        self.cx.finish(&mut ticket, Outcome::Untouched(cause.clone()));
        None
    }

    #[inline]
    pub(super) fn push_collective(&mut self, request: Request, plan: Result<Plan>) {
        if let Some(ticket) = self.admit(request) {
            self.collectives.push(ticket, plan, &mut self.cx);
        }
    }

    /// See [`Collectives::rush`].
    #[inline]
    pub(super) fn rush(&mut self, op: &Express<'_>, patience: u32) -> bool {
        let is_well = self.failure.is_none() && !self.is_paused && !self.has_absences;
        is_well && self.cx.blame.is_none() && self.collectives.rush(op, patience, &mut self.cx)
    }

    pub(super) fn push_transfer(&mut self, request: Request, checked: Result<()>) {
        let Some(mut ticket) = self.admit(request) else { return };
        if let Err(refusal) = checked {
            ticket.refuse(refusal, &mut self.cx);
        }
        // Without a valid peer it has been refused, and has no place to keep.
        if let Some(peer) = ticket.call.rank.filter(|&peer| peer < self.mailboxes.len()) {
            self.has_mail = true;
            self.attempt(|state| state.mailboxes[peer].push(ticket, &mut state.cx));
        }
    }

    fn each_mailbox(
        &mut self,
        mut action: impl FnMut(&mut Mailbox, &mut Context) -> Result<()>,
    ) -> Result<()> {
        self.mailboxes
            .iter_mut()
            .filter(|mailbox| mailbox.is_active())
            .try_for_each(|mailbox| action(mailbox, &mut self.cx))
    }

    /// Notes that a send or receive has become ready. It enters at the next step.
    pub(super) fn defer_entry(&mut self, node: &Node) {
        if self.failure.is_none() {
            self.entering.push(node.sequence);
            self.has_mail = true;
        }
    }

    pub(super) fn cancel(&mut self, node: &Node) {
        self.attempt(|state| match node.kind.is_point_to_point() {
            true => state.each_mailbox(|mailbox, cx| mailbox.cancel(node.sequence, cx)),
            false => state.collectives.cancel(node.sequence, &mut state.cx),
        });
    }

    pub(super) fn set_deadline(&mut self, node: &Node, limit: Duration) {
        let ticket = match node.kind.is_point_to_point() {
            true => self.mailboxes.iter_mut().find_map(|mailbox| mailbox.ticket(node.sequence)),
            false => self.collectives.ticket(node.sequence),
        };
        if let Some(ticket) = ticket {
            ticket.deadline.set_limit(limit, &mut self.cx);
        }
    }

    /// Whether a [`step`](Self::step) could achieve anything, now or when a peer acts.
    #[inline]
    pub(super) fn is_active(&self) -> bool {
        !self.is_paused && (self.has_mail || self.collectives.runnable().is_some())
    }

    /// Whether there is more to do than to wait for messages.
    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.collectives.is_empty()
            || (self.has_mail && self.mailboxes.iter().any(Mailbox::is_streaming))
    }

    /// Whether every call has finished its turn.
    pub(super) fn is_flushed(&self) -> bool {
        self.collectives.is_empty()
            && self.mailboxes.iter().all(|mailbox| mailbox.tickets().next().is_none())
    }

    /// Does a bounded amount of work, and says whether there was any.
    #[inline]
    pub(super) fn step(&mut self) -> bool {
        let mut moved = !self.is_paused && self.failure.is_none();
        if moved {
            self.attempt(|state| {
                moved = state.advance()? || (state.has_absences && state.check_absences()?);
                Ok(())
            });
        }
        self.cx.forget_time();
        moved
    }

    #[inline]
    fn advance(&mut self) -> Result<bool> {
        let mut moved = self.collectives.advance(&mut self.cx)?;
        if self.has_mail {
            for sequence in std::mem::take(&mut self.entering) {
                self.each_mailbox(|mailbox, cx| mailbox.enter(sequence, cx))?;
                moved = true;
            }
            let mut has_mail = false;
            self.each_mailbox(|mailbox, cx| {
                moved |= mailbox.advance(cx)?;
                has_mail |= mailbox.is_active();
                Ok(())
            })?;
            self.has_mail = has_mail;
        }
        if moved {
            self.cx.peers.iter_mut().for_each(|peer| peer.link.notify());
        }
        Ok(moved)
    }

    /// Ends what needs an absent rank. All that such a rank delivered has just been looked at.
    #[cold]
    fn check_absences(&mut self) -> Result<bool> {
        let mut moved = self.collectives.check_absences(&mut self.cx)?;
        self.each_mailbox(|mailbox, cx| mailbox.check_absence(cx).map(|ended| moved |= ended))?;
        Ok(moved)
    }

    /// Fails the group on every rank, unless it already has.
    #[cold]
    pub(super) fn fail(&mut self, cause: Error) {
        if self.failure.is_none() {
            self.cx.broadcast(&Message::Abort((&cause).into()));
            self.unlogged = Some(cause.clone());
            self.stop(cause);
        }
    }

    /// Ends every operation on this rank.
    fn stop(&mut self, cause: Error) {
        self.cx.peers.iter().for_each(|peer| peer.link.revoke());
        self.collectives.fail(&cause, &mut self.cx);
        self.mailboxes.iter_mut().for_each(|mailbox| mailbox.fail(&cause, &mut self.cx));
        self.has_mail = false;
        self.failure.get_or_insert(cause);
    }

    /// Ends what is unfinished and closes the links: with a goodbye, or as a killed process would.
    pub(super) fn leave(&mut self, how: Option<Leaving>) -> Remains {
        let mut remains = Remains::default();
        if std::mem::replace(&mut self.has_left, true) {
            return remains;
        }
        let (kind, what) = match how {
            Some(_) => (ErrorKind::Cancelled, "left the group before the operation finished"),
            None => (ErrorKind::PeerLost, "was cut off by fault injection"),
        };
        let rank = self.cx.rank;
        let cause = Error::blaming(kind, [rank], format!("{} {what}", self.cx.peers[rank].name));
        if let Some(how) = how {
            // The turns that an earlier leaver never came to count for nothing.
            let turns = self.cx.peers.iter().filter_map(|peer| match peer.absence {
                Some(Absence::Left { turn, .. }) => Some(turn),
                _ => None,
            });
            let turn = turns.fold(self.collectives.turn, u64::min);
            self.cx.broadcast(&Message::Goodbye { how, turn });
        }
        self.stop(cause);
        self.recovery = None;
        self.cx.peers.iter_mut().for_each(|peer| peer.link.close(&mut remains));
        self.cx.driver_is_stale = true;
        remains
    }

    /// Handles what `peer` has said on its control socket.
    pub(super) fn hear(&mut self, peer: usize) {
        let (control, mut messages) = (&mut self.cx.peers[peer].link.control, Vec::new());
        control.flush();
        let hangup = control.receive(&mut messages);
        // The driver may not be the one who listens, and must let go of a socket that has ended.
        self.cx.driver_is_stale |= hangup.is_some();
        messages.into_iter().for_each(|message| self.handle(peer, message));
        match hangup {
            Some(Hangup::Closed) if self.cx.peers[peer].is_ready => {
                self.lose(peer, Absence::Exited)
            }
            Some(Hangup::Closed) => {
                self.lose(peer, Absence::Unreachable("it gave up while connecting".into()))
            }
            Some(Hangup::Broken(error)) => self.lose(peer, Absence::Unreachable(error.to_string())),
            None => {}
        }
    }

    fn handle(&mut self, peer: usize, message: Message) {
        match message {
            Message::Ready => self.cx.peers[peer].is_ready = true,
            Message::Abort(cause) => {
                // What the peer finished before it failed should not fail here for want of a look.
                self.attempt(|state| state.advance().map(drop));
                self.fail(cause.into());
            }
            Message::Blame(cause) => self.cx.peers[peer].blame = cause.map(Into::into),
            Message::Goodbye { how, turn } => self.lose(peer, Absence::Left { how, turn }),
            Message::Withdraw { sequence } => self.attempt(|state| {
                state.collectives.consider_withdrawing(sequence, peer, &mut state.cx)
            }),
            Message::Withdrawn { by, .. } if by >= self.cx.peers.len() => {
                self.fail(self.cx.garbled(peer))
            }
            Message::Withdrawn { sequence, by } => {
                self.attempt(|state| state.collectives.withdraw(sequence, by, &mut state.cx))
            }
            Message::RollCall { id } => {
                let Collectives { turn, called, .. } = self.collectives;
                let busy = self.collectives.entered().is_some();
                let last_call =
                    self.cx.last_call.map(|(kind, sequence)| format!("{kind} #{sequence}"));
                self.cx
                    .tell(peer, &Message::Present(Presence { id, turn, busy, called, last_call }));
            }
            Message::Present(presence) => self.cx.peers[peer].presence = Some(presence),
            Message::Recovery(ballot) => self.election.hear(peer, ballot),
        }
    }

    /// A peer's absence fails nothing by itself: what it delivered can still be read.
    fn lose(&mut self, rank: usize, absence: Absence) {
        let peer = &mut self.cx.peers[rank];
        if peer.absence.is_none() {
            peer.link.end_output();
            if matches!(absence, Absence::Unreachable(_)) {
                // Its lanes may never end, and it may still be reading.
                peer.link.cut();
            }
            peer.absence = Some(absence);
            self.has_absences = true;
        }
    }

    /// Looks at every timer, and sets the alarm for the next.
    pub(super) fn check_timers(&mut self) {
        self.cx.alarm = None;
        self.attempt(|state| {
            let Self { cx, collectives, mailboxes, watchdog, .. } = state;
            collectives.check_timers(cx)?;
            if let Some((ticket, exchange)) = collectives.entered() {
                let rank = cx.rank;
                if let Some(error) = watchdog.check(
                    ticket,
                    |peer| peer != rank && !exchange.has_heard_from(peer),
                    cx,
                ) {
                    return exchange.compare_calls(ticket, cx).and(Err(error));
                }
            }
            for (peer, mailbox) in mailboxes.iter_mut().enumerate() {
                for (ticket, is_unmatched) in mailbox.tickets_mut() {
                    watchdog
                        .check(ticket, |rank| rank == peer && is_unmatched, cx)
                        .map_or(Ok(()), Err)?;
                }
            }
            Ok(())
        });
        self.check_lanes();
    }

    /// Fails the group if a lane has broken while its peer stays.
    pub(super) fn check_lanes(&mut self) {
        self.attempt(|Self { cx, broken_since, .. }| {
            let present = cx.peers.iter().enumerate().filter(|(_, peer)| peer.absence.is_none());
            let broken = present.filter_map(|(rank, peer)| {
                Some((rank, format!("the link to {} broke: {}", peer.name, peer.link.fault()?)))
            });
            let Some((rank, message)) = { broken }.next() else {
                *broken_since = None;
                return Ok(());
            };
            let since = *broken_since.get_or_insert(cx.now());
            if cx.is_due(since + EXPLANATION_TIME) {
                Err(Error::blaming(ErrorKind::PeerLost, [rank], message))
            } else {
                Ok(())
            }
        });
    }

    /// Fails the group if it is healthy, and stands for the next one.
    pub(super) fn recover(
        &mut self,
        card: Vec<u8>,
        wait: Duration,
    ) -> oneshot::Receiver<Result<Vec<Survivor>>> {
        let (sender, receiver) = oneshot::channel();
        let rank = self.cx.rank;
        let began = || {
            Error::blaming(
                ErrorKind::Cancelled,
                [rank],
                format!("{} began to recover the group", self.cx.peers[rank].name),
            )
        };
        self.fail(self.cx.blame.clone().unwrap_or_else(began));
        if !self.has_left {
            self.recovery = Some(sender);
            self.election.stand(
                Survivor { rank, completed: self.cx.completed, card },
                wait,
                self.cx.now(),
            );
            self.cx.driver_is_stale = true;
        }
        receiver
    }

    /// Moves the election on, if this rank is standing. Returns who to tell, once it has ended.
    pub(super) fn elect(&mut self) -> Option<impl FnOnce() + use<>> {
        self.recovery.as_ref()?;
        let result = self.election.poll(&self.contacts(), self.cx.now());
        for ballot in std::mem::take(&mut self.election.outbox) {
            self.cx.broadcast(&Message::Recovery(ballot));
        }
        if let Some(timer) = self.election.timer() {
            self.cx.wake_at(timer);
        }
        let (result, recovery) = (result?, self.recovery.take()?);
        Some(move || drop(recovery.send(result)))
    }

    /// See [`Election::confirm`].
    pub(super) fn confirm(&mut self, reached: &[usize]) -> Result<()> {
        self.cx.others().for_each(|peer| self.hear(peer));
        self.election.confirm(reached, &self.contacts())
    }

    fn contacts(&self) -> Vec<Contact> {
        let contact = |peer: &Peer| match &peer.absence {
            None => Contact::Connected,
            Some(absence) if absence.is_final() => Contact::Gone,
            Some(_) => Contact::Lost,
        };
        self.cx.peers.iter().map(contact).collect()
    }

    pub(super) fn set_paused(&mut self, is_paused: bool) {
        self.cx.peers.iter_mut().for_each(|peer| peer.link.control.is_muted = is_paused);
        (self.is_paused, self.cx.driver_is_stale) = (is_paused, true);
    }

    /// The finished operations that are remembered, then the oldest unfinished ones.
    pub(super) fn recent_operations(&self) -> Vec<OpRecord> {
        let tickets =
            self.collectives.tickets().chain(self.mailboxes.iter().flat_map(Mailbox::tickets));
        let mut unfinished =
            Vec::from_iter(tickets.filter(|ticket| ticket.task.is_some()).map(Ticket::record));
        unfinished.sort_by_key(OpRecord::issued);
        self.cx.history.iter().cloned().chain(unfinished.into_iter().take(CAPACITY)).collect()
    }
}
