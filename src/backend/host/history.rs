//! The record of a group's recent operations.

use std::collections::VecDeque;
use std::fmt;
use std::time::Instant;

use crate::call::{Call, OpKind};
use crate::error::{Error, Result};

/// How many finished operations a group remembers, and how many unfinished ones it lists.
pub(super) const CAPACITY: usize = 256;

/// One operation of a group, on this rank. From
/// [`Group::recent_operations`](crate::Group::recent_operations).
///
/// It displays as a line such as `all_reduce #42 (1024 x f32, Sum): succeeded after 1.2ms`.
#[derive(Clone, Debug)]
pub struct OpRecord {
    pub(super) call: Call,
    pub(super) sequence: u64,
    pub(super) label: Option<String>,
    pub(super) issued: Instant,
    pub(super) entered: Option<Instant>,
    pub(super) finished: Option<(Instant, Result<()>)>,
}

/// How far an operation has got on this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OpState {
    /// It waits for earlier work on this rank.
    Queued,
    /// It is running, or waits for other ranks.
    Entered,
    /// It ended with `Ok`.
    Succeeded,
    /// It ended with an error.
    Failed,
}

impl OpRecord {
    /// What the operation does.
    pub fn kind(&self) -> OpKind {
        self.call.kind
    }

    /// See [`Work::sequence`](crate::Work::sequence).
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// How far it had got when the record was taken.
    pub fn state(&self) -> OpState {
        match (&self.finished, self.entered) {
            (Some((_, Ok(()))), _) => OpState::Succeeded,
            (Some((_, Err(_))), _) => OpState::Failed,
            (None, Some(_)) => OpState::Entered,
            (None, None) => OpState::Queued,
        }
    }

    /// Why it failed.
    pub fn error(&self) -> Option<&Error> {
        self.finished.as_ref()?.1.as_ref().err()
    }

    /// When it was called.
    pub fn issued(&self) -> Instant {
        self.issued
    }

    /// When it was ready to run, which is when its deadline began.
    pub fn entered(&self) -> Option<Instant> {
        self.entered
    }

    /// When it ended.
    pub fn finished(&self) -> Option<Instant> {
        self.finished.as_ref().map(|(at, _)| *at)
    }
}

impl fmt::Display for OpRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.call.quote(self.sequence, self.label.as_deref()))?;
        match (&self.finished, self.entered) {
            (Some((at, Ok(()))), _) => write!(f, "succeeded after {:.1?}", *at - self.issued),
            (Some((at, Err(error))), _) => {
                write!(f, "failed after {:.1?} ({:?})", *at - self.issued, error.kind())
            }
            (None, Some(at)) => write!(f, "entered {:.1?} ago", at.elapsed()),
            (None, None) => write!(f, "queued {:.1?} ago", self.issued.elapsed()),
        }
    }
}

/// The last [`CAPACITY`] finished operations, oldest first.
#[derive(Default)]
pub(super) struct History(VecDeque<OpRecord>);

impl History {
    #[inline]
    pub(super) fn push(&mut self, record: OpRecord) {
        if self.0.len() == CAPACITY {
            self.0.pop_front();
        }
        self.0.push_back(record);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &OpRecord> {
        self.0.iter()
    }
}
