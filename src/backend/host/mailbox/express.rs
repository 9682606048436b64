//! The short cut for a small message, when no other is in line between the two ranks.
//!
//! It puts the same frames on the lane as a queued transfer would.

use super::{CREDIT, EAGER, Mailbox, OVERHEAD};
use crate::backend::host::context::Context;
use crate::backend::host::express::Post;
use crate::backend::host::wire::{Header, Purpose};
use crate::call::{Call, OpKind};
use crate::memory::Stores;
use crate::transport::{Frame, Lane, Taken};

impl Mailbox {
    /// Sends or receives over shared memory, and says whether it has. If not, `post` is untouched.
    #[inline]
    pub(in crate::backend::host) fn rush(
        &mut self,
        post: &Post<'_>,
        patience: u32,
        cx: &mut Context,
    ) -> bool {
        if self.is_active() || post.data.len() > EAGER {
            return false;
        }
        let is_done = match post.call.kind {
            OpKind::Send => self.rush_send(post, cx),
            _ => self.arrived.is_empty() && self.rush_receive(post, patience, cx),
        };
        if is_done {
            cx.history.commit();
            cx.last_call = Some((post.call.kind, post.sequence));
        }
        is_done
    }

    #[inline]
    fn rush_send(
        &mut self,
        &Post { call, sequence, data, .. }: &Post<'_>,
        cx: &mut Context,
    ) -> bool {
        let (lane, cost) = (self.lane(cx), data.len() + OVERHEAD);
        if cost > self.credit {
            self.peek_past_credit(lane);
        }
        let head = Header::new(Purpose::Eager, sequence, call).0;
        // SAFETY: the caller has borrowed the idle range, and it is copied and not lent.
        if cost > self.credit || !unsafe { lane.send(head, data.private()) } {
            return false;
        }
        self.credit -= cost;
        cx.history.prepare(call, sequence);
        cx.peers[self.peer].link.notify();
        true
    }

    #[inline]
    fn rush_receive(&mut self, post: &Post<'_>, mut patience: u32, cx: &mut Context) -> bool {
        let &Post { call, sequence, data, .. } = post;
        // Credit goes back first, as there may be no room for it later.
        if self.owed >= CREDIT / 4 {
            if !self.lane(cx).send_bytes(Header::bare(Purpose::Credit, self.owed as u64).0, &[]) {
                return false;
            }
            self.owed = 0;
        }
        cx.history.prepare(call, sequence);
        let (link, send) = (&mut cx.peers[self.peer].link, Call { kind: OpKind::Send, ..*call });
        let [_, terms @ ..] = Header::new(Purpose::Eager, 0, &send).0;
        let is_match = loop {
            match self.peek_past_credit(&mut link.messages) {
                Some(frame) => break frame.head[1..] == terms && frame.len == data.len(),
                None if patience > 0 => patience -= 1,
                None => break false,
            }
            std::hint::spin_loop();
        };
        // SAFETY: the caller has borrowed the idle range for writing.
        let take = |lane: &mut Lane| lane.take_into(unsafe { data.as_mut_slice() }, Stores::Cached);
        let is_done = is_match && take(&mut link.messages) == Taken::Whole;
        self.owed += if is_done { data.len() + OVERHEAD } else { 0 };
        link.notify();
        is_done
    }

    /// The next frame that does not just return credit.
    #[inline]
    fn peek_past_credit(&mut self, lane: &mut Lane) -> Option<Frame> {
        loop {
            let frame = lane.peek()?;
            let (header, spent) = (Header(frame.head), (CREDIT - self.credit) as u64);
            if header.purpose() != Some(Purpose::Credit) || header.sequence() > spent {
                return Some(frame);
            }
            self.credit += header.sequence() as usize;
            let _ = lane.consume();
        }
    }
}
