//! A short cut for a small collective that waits for nothing on this rank.
//!
//! Queuing an operation costs twice what its data takes to cross between cores. So the call greets
//! the peers at once, and waits a moment for theirs. If they come and agree, it is over without ever
//! having been a task. If not, it is queued as usual, under the same hold of the engine's lock and
//! with its greetings already sent. Peers cannot tell the difference.

use smallvec::SmallVec;

use super::context::Context;
use super::history::OpRecord;
use super::wire::{Header, Purpose};
use crate::call::Call;
use crate::memory::Region;
use crate::plan::{Plan, Round, Span};
use crate::reduce::reduce;
use crate::sched::Access;
use crate::transport::MIN_LOAN;

/// How many times to look for a greeting: 2 to 6 µs, by the CPU.
pub(super) const PATIENCE: u32 = 100;

/// A collective whose ranges nothing else is using, and that has neither a note nor a cargo.
pub(crate) struct Express<'a> {
    pub(crate) call: &'a Call,
    pub(crate) sequence: u64,
    pub(crate) plan: &'a Plan,
    pub(crate) accesses: &'a [Access],
}

impl Express<'_> {
    /// Whether the greetings carry all of the data, and none of it is lent.
    #[inline]
    pub(crate) fn suits(call: &Call, plan: &Plan) -> bool {
        let bytes =
            call.element.zip(call.count).map_or(0, |(element, count)| count * element.size());
        bytes < MIN_LOAN && plan.rounds() == 1
    }

    #[inline]
    fn region(&self, span: Span) -> Region {
        match span.len {
            0 => Region::EMPTY,
            len => {
                self.accesses[span.buffer].region().slice(span.start..span.start + len).private()
            }
        }
    }

    /// Runs the collective over shared memory, or says how many of the others it has greeted.
    #[inline]
    pub(super) fn run(&self, mut patience: u32, cx: &mut Context) -> Result<(), usize> {
        let Self { call, sequence, plan, .. } = *self;
        let head = Header::new(Purpose::Piece, sequence, call).0;
        for (greeted, peer) in cx.others().enumerate() {
            let link = &mut cx.peers[peer].link;
            // SAFETY: the caller has borrowed the idle range, and it is copied and not lent.
            if !unsafe { link.collectives.send(head, self.region(plan.source(peer))) } {
                return Err(greeted);
            }
        }
        let now = std::time::Instant::now();
        cx.peers.iter_mut().for_each(|peer| peer.link.notify());

        for peer in cx.others() {
            let lane = &mut cx.peers[peer].link.collectives;
            loop {
                match lane.peek() {
                    Some(frame) if frame.head == head && frame.len == plan.target(peer).len => {
                        break;
                    }
                    None if patience > 0 => patience -= 1,
                    _ => return Err(cx.peers.len() - 1),
                }
                std::hint::spin_loop();
            }
        }
        self.take(cx);

        let (entered, finished) = (Some(now), Some((now, Ok(()))));
        cx.history.push(OpRecord {
            call: *call,
            sequence,
            label: None,
            issued: now,
            entered,
            finished,
        });
        (cx.last_call, cx.completed) = (Some((call.kind, sequence)), sequence);
        Ok(())
    }

    /// Takes every peer's greeting, which is here and of the right length.
    #[inline]
    fn take(&self, cx: &mut Context) {
        let Self { call, plan, .. } = *self;
        let (own, is_reduced) = (cx.rank, plan.round(0) == Round::Reduce);
        let mut sources = SmallVec::<[*const u8; 16]>::new();
        for (rank, peer) in cx.peers.iter_mut().enumerate() {
            let piece = match rank == own {
                true => self.region(plan.source(own)),
                false => peer.link.collectives.open().expect("a small piece is not lent").body,
            };
            if is_reduced {
                sources.push(piece.as_ptr());
            } else if plan.target(rank).len > 0 {
                // SAFETY: the caller has borrowed the idle range, whose spans are equal or disjoint.
                unsafe { self.region(plan.target(rank)).copy_from(piece) };
            }
        }
        if let Some((element, op)) = call.element.zip(call.op).filter(|_| is_reduced) {
            let target = self.region(plan.target(own));
            // SAFETY: as above. Every source is open, and as long as the target unless that is empty.
            unsafe {
                reduce(element, op, &sources, target.as_ptr(), target.len() / element.size())
            };
        }
        for peer in cx.others() {
            let link = &mut cx.peers[peer].link;
            let _ = link.collectives.consume();
            link.notify();
        }
    }
}
