//! Positions in streams.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::{Device, Stream};
use crate::error::{Error, Result};
use crate::runtime::block_on;
use crate::sched::{Milestone, Node, Reached, within};

/// An event: a position in a stream, which threads and other streams can wait for.
///
/// ```
/// # use std::time::Duration;
/// # use async_ccl::{Device, EventManager};
/// let (producer, consumer) = (Device::host().stream()?, Device::host().stream()?);
/// let (mut start, mut produced) = (EventManager::new(), EventManager::new());
/// start.record(&producer)?;
/// producer.launch((), |()| println!("first"));
/// produced.record(&producer)?;
///
/// produced.block(&consumer)?;
/// consumer.launch((), |()| println!("second"));
///
/// produced.blocking_wait_timeout(Duration::from_secs(30))?;
/// println!("producing took {:?}", produced.elapsed_since(&start)?);
/// # async_ccl::Result::Ok(())
/// ```
///
/// The event is created by its first [`record`](Self::record), and belongs to that device from
/// then on. Before that, every use is [`InvalidArgument`](crate::ErrorKind::InvalidArgument).
/// Blocking and waiting refer to the last record at the time; a later one does not move them.
/// An event fails only if its stream has.
#[derive(Default)]
pub struct EventManager {
    last: Option<Record>,
}

struct Record {
    device: Device,
    marker: Arc<Node>,
    reached_at: Arc<OnceLock<Instant>>,
}

impl EventManager {
    /// An event that has not been recorded.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the event has ever been recorded.
    pub fn is_created(&self) -> bool {
        self.last.is_some()
    }

    /// The device of the first record.
    pub fn device(&self) -> Option<&Device> {
        self.last.as_ref().map(|record| &record.device)
    }

    /// Moves the event to the end of what is now queued on `stream`.
    ///
    /// # Errors
    ///
    /// If the event was created on another device.
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        let device = stream.device().clone();
        if let Some(own) = self.device().filter(|own| **own != device) {
            return Err(Error::invalid(format!(
                "an event of {own} cannot be recorded on {device}"
            )));
        }
        let reached_at = Arc::new(OnceLock::new());
        let clock = reached_at.clone();
        let marker = stream.order.mark(move || _ = clock.set(Instant::now()));
        self.last = Some(Record { device, marker, reached_at });
        Ok(())
    }

    /// Makes the work that is queued on `stream` from now on wait for the event. The calling
    /// thread does not wait.
    pub fn block(&self, stream: &Stream) -> Result<()> {
        stream.order.block_on(self.recorded()?.marker.clone());
        Ok(())
    }

    /// Whether the stream has reached the event.
    pub fn query(&self) -> Result<bool> {
        let marker = &self.recorded()?.marker;
        let reached = marker.has(Milestone::Reported);
        marker.check().map(|()| reached)
    }

    /// Waits until the stream reaches the event.
    pub async fn wait(&self) -> Result<()> {
        let marker = &self.recorded()?.marker;
        Reached::new(marker.clone(), Milestone::Reported).await;
        marker.check()
    }

    /// Waits until the stream reaches the event, for at most `timeout`.
    ///
    /// # Errors
    ///
    /// [`WaitElapsed`](crate::ErrorKind::WaitElapsed) if time runs out first. You can wait again.
    pub async fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        within(timeout, self.wait(), || "the work before an event".into()).await
    }

    /// The blocking form of [`wait`](Self::wait).
    pub fn blocking_wait(&self) -> Result<()> {
        block_on(self.wait())
    }

    /// The blocking form of [`wait_timeout`](Self::wait_timeout).
    pub fn blocking_wait_timeout(&self, timeout: Duration) -> Result<()> {
        block_on(self.wait_timeout(timeout))
    }

    /// The time from `start` to this event, or zero if this one came first.
    ///
    /// # Errors
    ///
    /// Unless both events have been reached.
    pub fn elapsed_since(&self, start: &EventManager) -> Result<Duration> {
        Ok(self.reached_at()?.saturating_duration_since(start.reached_at()?))
    }

    fn reached_at(&self) -> Result<Instant> {
        let reached = self.query()?;
        let time = self.recorded()?.reached_at.get().filter(|_| reached);
        time.copied()
            .ok_or_else(|| Error::invalid("an event has no time until its stream reaches it"))
    }

    fn recorded(&self) -> Result<&Record> {
        self.last.as_ref().ok_or_else(|| Error::invalid("the event has not been recorded yet"))
    }
}

impl fmt::Debug for EventManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventManager").field("device", &self.device()).finish_non_exhaustive()
    }
}
