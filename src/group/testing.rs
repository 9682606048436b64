//! Faults on demand, for testing how a program handles timeouts, cancellation and lost ranks.
//!
//! Make all ranks in one process with [`GroupBuilder::local`](crate::GroupBuilder::local), take
//! [`Faults`] for the rank that should misbehave, and run your own code on the groups as usual.
//! They are ordinary groups, so the errors are those that real failures give.
//!
//! ```
//! use std::time::Duration;
//! use async_ccl::testing::Faults;
//! use async_ccl::{Device, ErrorKind, Group};
//!
//! let mut ranks = Group::builder().blocking_local(&[Device::host(), Device::host()])?;
//! let straggler = Faults::new(&ranks[1]);
//!
//! // A slow rank makes a timed wait run out, and harms nothing.
//! straggler.pause();
//! let works: Vec<_> = ranks.iter_mut().map(|rank| rank.barrier()).collect();
//! let waited = works[0].blocking_wait_timeout(Duration::from_millis(10));
//! assert_eq!(waited.unwrap_err().kind(), ErrorKind::WaitElapsed);
//! straggler.resume();
//! works[0].synchronize()?;
//!
//! // A dead one is named.
//! straggler.kill();
//! let error = ranks[0].barrier().synchronize().unwrap_err();
//! assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[1][..]));
//! # Ok::<(), async_ccl::Error>(())
//! ```

use std::fmt;
use std::time::Duration;

use super::{Current, Group};
use crate::runtime;

/// Makes one rank of one group misbehave. It works from any thread, and follows the group through
/// [`recover`](Group::recover).
#[derive(Clone)]
pub struct Faults(Current);

impl Faults {
    /// Controls the rank that holds `group`.
    pub fn new(group: &Group) -> Self {
        Self(group.current.clone())
    }

    /// Makes the rank look like a stopped process, or one behind a cut cable: its calls are queued,
    /// but it moves no data, answers no peer and notices no deadline. Its streams keep running.
    pub fn pause(&self) {
        self.0.engine().set_paused(true);
    }

    /// Ends a [`pause`](Self::pause).
    pub fn resume(&self) {
        self.0.engine().set_paused(false);
    }

    /// [`Pause`](Self::pause)s the rank now, and resumes it after `delay`.
    pub fn delay(&self, delay: Duration) {
        self.pause();
        let faults = self.clone();
        drop(runtime::detach(async move {
            tokio::time::sleep(delay).await;
            faults.resume();
            Ok(())
        }));
    }

    /// Makes the rank look like a killed process: its connections end without a word. Its own
    /// operations fail with [`PeerLost`](crate::ErrorKind::PeerLost).
    pub fn kill(&self) {
        self.0.engine().leave(None).dispose();
    }
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Faults").finish_non_exhaustive()
    }
}
