//! Rebuilding a group from its survivors.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Group;
use super::builder::Settings;
use super::membership::{Membership, Roster};
use crate::backend::host::{Absence, Engine, Leaving, Survivor};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::rendezvous::Deadline;
use crate::runtime::{self, block_on};
use crate::transport::{Card, Link, Listener, Remains};

/// The least time that the agreed survivors get to connect.
const MIN_CONNECT_TIME: Duration = Duration::from_secs(2);
/// How long a survivor whose connection failed has to be seen to exit. A dying process closes its
/// sockets one by one.
const EXIT_TIME: Duration = Duration::from_secs(1);

/// Who came through a [`Group::recover`], and how far each had got. It is the same on all ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recovery {
    survivors: Vec<usize>,
    completed: Vec<u64>,
    lost: Vec<usize>,
}

impl Recovery {
    /// The survivors' old ranks, indexed by new rank. Their order is kept.
    pub fn survivors(&self) -> &[usize] {
        &self.survivors
    }

    /// The old ranks that are not in the new group.
    pub fn lost(&self) -> &[usize] {
        &self.lost
    }

    /// What an old rank has become, if it survived.
    pub fn new_rank(&self, old_rank: usize) -> Option<usize> {
        self.survivors.binary_search(&old_rank).ok()
    }

    /// The [sequence number](crate::Work::sequence) of the last collective that succeeded on a
    /// survivor, or 0 if none did.
    pub fn last_succeeded(&self, old_rank: usize) -> Option<u64> {
        self.new_rank(old_rank).map(|rank| self.completed[rank])
    }

    /// The *new* rank of the survivor that got furthest, or the lowest of several: the root to
    /// resynchronise from.
    pub fn furthest(&self) -> usize {
        (0..self.completed.len()).rev().max_by_key(|&rank| self.completed[rank]).unwrap_or(0)
    }
}

/// Where a group's recovery stands between calls.
#[derive(Default)]
pub(super) enum Recovering {
    #[default]
    No,
    Running(Pin<Box<dyn Future<Output = Result<Attempt>> + Send + Sync>>),
    /// An attempt found no quorum. The next offers the same address, which others may hold.
    Stalled(Box<Listener>),
    /// The survivors were agreed, but this rank did not reach them.
    Failed(Error),
}

/// How an attempt ended, if it did not fail for good.
pub(super) enum Attempt {
    Recovered(Box<(Membership, Recovery)>),
    Stalled(Box<Listener>, Error),
}

impl Group {
    /// Rebuilds the group from the ranks that call this in time, and renumbers them.
    ///
    /// ```
    /// # use async_ccl::{Device, Group, ReduceOp};
    /// # let mut ranks = Group::builder().blocking_local(&[Device::host(), Device::host()])?;
    /// # async_ccl::testing::Faults::new(&ranks[0]).kill();
    /// # let (mut world, mut step, mut loss) = (ranks.remove(1), [7u64], [0.5f32]);
    /// if let Err(error) = world.blocking_all_reduce(&mut loss, ReduceOp::Avg) {
    ///     let recovery = world.blocking_recover()?;
    ///     println!("{error}; going on without {:?}", recovery.lost());
    ///     world.blocking_broadcast(&mut step, recovery.furthest())?; // and the weights
    /// }
    /// # assert_eq!(world.size(), 1);
    /// # Ok::<(), async_ccl::Error>(())
    /// ```
    ///
    /// A healthy group is failed first, on every rank. Ranks that have exited or left are not
    /// waited for; any other gets the [`recovery_wait`](crate::GroupBuilder::recovery_wait).
    /// Afterwards the group has a new id and counts its operations from 1 again. Buffers keep
    /// their failure marks.
    ///
    /// The last operations before a failure can succeed on some ranks and fail on others, so the
    /// survivors must resynchronise their state.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](crate::ErrorKind::Unavailable), leaving the group failed:
    ///
    /// - unless the callers are more than half of the ranks that may still be running, or exactly
    ///   half with the lowest of them. So two sides of a partition never both continue. This may
    ///   be tried again;
    /// - if the others have recovered without this rank, or it could not connect to enough of them.
    ///   That is final.
    ///
    /// # Cancel safety
    ///
    /// It starts when first polled and then goes on by itself. If the future is dropped, call this
    /// again to get the result.
    pub async fn recover(&mut self) -> Result<Recovery> {
        let attempt = loop {
            let listener = match &mut self.recovering {
                Recovering::Running(attempt) => break attempt.await,
                Recovering::Failed(error) => return Err(error.clone()),
                _ => match std::mem::take(&mut self.recovering) {
                    Recovering::Stalled(listener) => listener,
                    _ => Box::new(self.settings.listen(&self.device)?),
                },
            };
            let Membership { engine, rank, .. } = &self.membership;
            let attempt =
                attempt(engine.clone(), *rank, self.size(), listener, self.settings.clone());
            let attempt = equip(attempt, self.device.clone(), self.settings.clone());
            self.recovering = Recovering::Running(Box::pin(runtime::detach(attempt)));
        };
        let (recovering, result) = match attempt {
            Ok(Attempt::Recovered(recovered)) => {
                let (membership, recovery) = *recovered;
                *self.current.0.lock() = membership.engine.clone();
                let old = std::mem::replace(&mut self.membership, membership);
                // Dropping it waits for the vendor's library, which a `poll` must not.
                drop(runtime::unblock(move || {
                    drop(old);
                    Ok(())
                }));
                (self.collectives, self.transfers) = (0, 0);
                (Recovering::No, Ok(recovery))
            }
            Ok(Attempt::Stalled(listener, error)) => (Recovering::Stalled(listener), Err(error)),
            Err(error) => (Recovering::Failed(error.clone()), Err(error)),
        };
        self.recovering = recovering;
        result
    }

    /// The blocking form of [`recover`](Self::recover).
    pub fn blocking_recover(&mut self) -> Result<Recovery> {
        block_on(self.recover())
    }
}

/// Gives the group that `attempt` recovers its vendor's communicator, or its inner groups.
async fn equip(
    attempt: impl Future<Output = Result<Attempt>>,
    device: Device,
    settings: Settings,
) -> Result<Attempt> {
    let (membership, recovery) = match attempt.await? {
        Attempt::Recovered(recovered) => *recovered,
        stalled => return Ok(stalled),
    };
    let mut group = Group::new(membership, device, settings);
    // If that fails, so has the new group, which is recovered in its turn.
    let _ = group.attach(None).await;
    Ok(Attempt::Recovered(Box::new((group.membership, recovery))))
}

async fn attempt(
    old: Arc<Engine>,
    old_rank: usize,
    old_size: usize,
    listener: Box<Listener>,
    settings: Settings,
) -> Result<Attempt> {
    let wait = settings.recovery_wait;
    let elected = match old.elect(listener.card().encode(), wait).await {
        Ok(elected) => elected,
        Err(error) => return Ok(Attempt::Stalled(listener, error)),
    };
    let survivors = Vec::from_iter(elected.iter().map(|survivor| survivor.rank));
    let cards = elected.iter().map(|Survivor { rank, card, .. }| Card::decode(*rank, card));
    let mut roster = Roster::new(
        survivors.partition_point(|&rank| rank < old_rank),
        cards.collect::<Result<_>>()?,
        &settings,
    )?;

    // A survivor that is lost from here on stays a member, so that all agree on who the members
    // are. The new group's first operation then fails, and it is recovered in its turn.
    // Only a link shows that a survivor has decided the same, so every pair makes one.
    let links = roster.dial(*listener, true, Deadline::after(wait.max(MIN_CONNECT_TIME))).await?;
    let mut outcomes = Vec::new();
    let patience = Instant::now() + EXIT_TIME;
    for (link, &peer) in links.into_iter().flatten().zip(&survivors) {
        outcomes.push(explain(link, &old, peer, patience).await);
    }
    let reached = survivors.iter().zip(&outcomes).filter(|(_, link)| link.is_ok());
    old.confirm(&Vec::from_iter(reached.map(|(&rank, _)| rank)))?;
    let membership = roster.start(outcomes.into_iter().map(Some).collect())?;
    tokio::spawn(see_off(old.leave(Some(Leaving::Recovered))));

    let completed = elected.iter().map(|survivor| survivor.completed).collect();
    let lost = (0..old_size).filter(|rank| !survivors.contains(rank)).collect();
    Ok(Attempt::Recovered(Box::new((membership, Recovery { survivors, completed, lost }))))
}

/// Tells from the `old` group whether a failed connection to `peer` means that it has exited.
async fn explain(
    link: io::Result<Link>,
    old: &Engine,
    peer: usize,
    patience: Instant,
) -> Result<Link, Absence> {
    let cause = match link {
        Ok(link) => return Ok(link),
        Err(cause) => cause,
    };
    let may_be_dying = cause.kind() != io::ErrorKind::TimedOut;
    loop {
        match old.absence(peer) {
            Some(absence) if absence.is_final() => return Err(Absence::Exited),
            None if may_be_dying && Instant::now() < patience => {
                sleep(Duration::from_millis(1)).await
            }
            _ => return Err(Absence::Unreachable(cause.to_string())),
        }
    }
}

/// Keeps the old sockets until the news has reached the ranks that were left out, however long they
/// are stopped or cut off. Otherwise they would take this rank for dead, and might carry on too.
async fn see_off(mut remains: Remains) {
    let mut pause = Duration::from_millis(1);
    while !remains.dispose() {
        sleep(pause).await;
        pause = (2 * pause).min(Duration::from_secs(1));
    }
}
