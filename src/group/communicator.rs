//! Giving a connected group its vendor's communicator.

use std::ffi::c_void;

use futures::future::{try_join, try_join_all};

use super::Group;
use crate::backend::vendor::{Channel, Handle, MAX_ID_BYTES};
use crate::device::Buffer;
use crate::error::{Error, Result};
use crate::sched::Work;

/// A length, and an id padded to the longest.
const ENVELOPE: usize = size_of::<u32>() + MAX_ID_BYTES;

impl Group {
    /// Lends the vendor's communicator, such as an `ncclComm_t`, to `call`. The device is current
    /// meanwhile. This blocks until the library is idle, and the group can neither launch nor abort
    /// until `call` returns.
    ///
    /// # Errors
    ///
    /// The group's failure, or [`InvalidArgument`](crate::ErrorKind::InvalidArgument) on the host.
    ///
    /// # Safety
    ///
    /// `call` neither keeps nor ends the communicator. If it queues operations, all of this group's
    /// have finished, every rank queues the same ones, and they finish before the group's next call.
    /// Nothing checks them, and they have no deadline.
    pub unsafe fn with_raw_communicator<R>(
        &self,
        call: impl FnOnce(*mut c_void) -> R,
    ) -> Result<R> {
        let channel = self.membership.channel.as_ref();
        let channel =
            channel.ok_or_else(|| Error::invalid("the group has no vendor's communicator"))?;
        channel.lend(|raw| call(raw.0))
    }

    /// Makes the communicator of a new group, or takes over `adopted`. An error fails the group.
    ///
    /// Rank 0 hands out the id, hears from every rank and answers. So each rank always has a receive
    /// pending, by which it learns of a dead peer or a deadline while the library waits.
    pub(super) async fn attach(&mut self, adopted: Option<Handle>) -> Result<()> {
        let Some(device) = self.device.accelerator() else { return Ok(()) };
        let membership = &mut self.membership;
        let (engine, cards) = (membership.engine.clone(), &membership.cards);
        let shares_process = (1..cards.len())
            .any(|rank| cards[..rank].iter().any(|card| card.shares_process_with(&cards[rank])));
        let channel = Channel::new(
            device,
            engine.clone(),
            membership.rank,
            membership.layout,
            shares_process,
        )
        .await
        .inspect_err(|error| engine.fail(error.clone()))?;
        membership.channel = Some(channel.clone());

        let connected = async {
            let (others, size) = (1..self.size(), self.size());
            let id = match self.rank() {
                0 if adopted.is_some() => Vec::new(),
                0 => channel.unique_id().await?,
                _ => self.hear(0, ENVELOPE).await?,
            };
            let connect = async {
                match adopted {
                    // SAFETY: the promise of `GroupBuilder::communicator`.
                    Some(raw) => unsafe { channel.adopt(raw) }.await,
                    None => channel.connect(id.clone()).await,
                }
            };
            if self.rank() == 0 {
                let told =
                    Vec::from_iter(others.clone().map(|rank| self.tell(rank, &id, ENVELOPE)));
                let heard = try_join_all(others.map(|rank| self.hear(rank, 4)));
                try_join(connect, try_join(try_join_all(told), heard)).await?;
                try_join_all((1..size).map(|rank| self.tell(rank, &[], 4))).await?;
            } else {
                let answer = self.hear(0, 4);
                try_join(async { connect.await.map(|()| self.tell(0, &[], 4))?.await }, answer)
                    .await?;
            }
            Ok(())
        };
        let result: Result<()> = connected.await;
        result.map_err(|error| {
            channel.fail(error.clone());
            engine.failure().unwrap_or(error)
        })?;
        self.transfers = 0;
        engine.forget_history();
        Ok(())
    }

    /// Sends `bytes` after their length, padded to `len`.
    fn tell(&mut self, peer: usize, bytes: &[u8], len: usize) -> Work {
        let mut envelope = [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
        envelope.resize(len, 0);
        let limit = self.settings.connect_deadline().length();
        self.setting_up().send(&Buffer::from(envelope), peer, u32::MAX).deadline(limit)
    }

    fn hear(&mut self, peer: usize, len: usize) -> impl Future<Output = Result<Vec<u8>>> + use<> {
        let mut envelope = Buffer::from(vec![0u8; len]);
        let limit = self.settings.connect_deadline().length();
        self.setting_up().recv(&mut envelope, peer, u32::MAX).deadline(limit);
        async move {
            let (len, bytes) = envelope.read().await?.split_at(size_of::<u32>());
            let len = u32::from_le(bytemuck::pod_read_unaligned(len));
            Ok(bytes.iter().take(len as usize).copied().collect())
        }
    }

    fn setting_up(&mut self) -> super::Scoped<'_> {
        self.scoped(|options| {
            (options.on_host, options.label) = (true, Some("making the communicator".into()));
        })
    }
}
