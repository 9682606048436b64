//! The one path by which a call becomes a task and reaches the engine.

use super::Group;
use crate::backend::host::Request;
use crate::call::{Call, Note, OpKind, Shape};
use crate::device::RawSlice;
use crate::element::ReduceOp;
use crate::error::{Error, ErrorKind, Result};
use crate::plan::{Layout, Plan, Span};
use crate::sched::{Accesses, Mode, Task, Work};

/// A call being put together. Its ranges are added before it is checked, so that a refused call
/// marks what it would have written.
pub(super) struct Draft {
    call: Call,
    pub(super) shape: Shape,
    accesses: Accesses,
}

impl Draft {
    #[inline]
    pub(super) fn new(kind: OpKind) -> Self {
        Self { call: Call::new(kind), shape: Shape::Even, accesses: Accesses::new() }
    }

    /// A call whose type and count are those of `data`.
    #[inline]
    pub(super) fn sized(kind: OpKind, data: RawSlice<'_>) -> Self {
        Self::new(kind)
            .with(|call| (call.element, call.count) = (Some(data.element), Some(data.len)))
    }

    #[inline]
    pub(super) fn with(mut self, change: impl FnOnce(&mut Call)) -> Self {
        change(&mut self.call);
        self
    }

    #[inline]
    pub(super) fn op(self, op: ReduceOp) -> Self {
        self.with(|call| call.op = Some(op))
    }

    #[inline]
    pub(super) fn root(self, root: usize) -> Self {
        self.with(|call| call.rank = Some(root))
    }

    /// Adds a range, and returns it as plans know it.
    #[inline]
    pub(super) fn add(&mut self, slice: RawSlice<'_>, mode: Mode) -> Span {
        let access = slice.access(mode);
        let span = Span { buffer: self.accesses.len(), start: 0, len: access.len() };
        self.accesses.push(access);
        span
    }

    /// Adds a range that only some ranks use.
    pub(super) fn add_if(&mut self, is_used: bool, slice: RawSlice<'_>, mode: Mode) -> Span {
        if is_used { self.add(slice, mode) } else { Span::EMPTY }
    }
}

impl Group {
    /// Issues a collective. If the common checks pass, `plan` makes the rest and plans it.
    #[inline]
    pub(super) fn collective(
        &mut self,
        draft: Draft,
        plan: impl FnOnce(usize, Layout) -> Result<Plan>,
    ) -> Work {
        self.collectives += 1;
        let plan = self.check(&draft.call).and_then(|()| plan(self.rank(), self.membership.layout));
        let plan = plan.map_err(|cause| refusal(&draft.call, self.collectives, &cause));
        let request = self.request(draft, self.collectives);
        let work = request.task.work();
        self.membership.engine.submit_collective(request, plan);
        work
    }

    /// Issues a send or a receive.
    pub(super) fn transfer(
        &mut self,
        kind: OpKind,
        data: RawSlice<'_>,
        mode: Mode,
        peer: usize,
        tag: u32,
    ) -> Work {
        let mut draft =
            Draft::sized(kind, data).with(|call| (call.rank, call.tag) = (Some(peer), tag));
        draft.add(data, mode);
        self.transfers += 1;
        let checked =
            self.check(&draft.call).map_err(|cause| refusal(&draft.call, self.transfers, &cause));
        let request = self.request(draft, self.transfers);
        let work = request.task.work();
        self.membership.engine.submit_transfer(request, checked);
        work
    }

    /// The checks that every kind of call shares.
    #[inline]
    fn check(&self, call: &Call) -> Result<()> {
        if let Some(rank) = call.rank.filter(|&rank| rank >= self.size()) {
            return Err(Error::invalid(format!(
                "there is no rank {rank} in a group of {}",
                self.size()
            )));
        }
        if let Some((element, op)) = call.element.zip(call.op)
            && !self.device.capabilities().supports_reduction(element, op)
        {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("{op:?} of {element} is not supported"),
            ));
        }
        match self.options.label.as_ref().map(String::len).filter(|&len| len > Note::MAX_LABEL) {
            Some(len) => Err(Error::invalid(format!(
                "its label has {len} bytes, and the limit is {}",
                Note::MAX_LABEL
            ))),
            None => Ok(()),
        }
    }

    #[inline]
    fn request(&mut self, Draft { call, shape, accesses }: Draft, sequence: u64) -> Request {
        let options = &self.options;
        let executor = Some(self.membership.engine.clone() as _);
        let task =
            Task::new(call.kind, sequence, executor, accesses, options.stream.clone(), |node| {
                match &options.stream {
                    Some(stream) if options.shares_stream_slot => stream.precede(node),
                    Some(stream) => stream.append(node),
                    None => {}
                }
            });
        if options.in_batch {
            self.batched.push(task.node().clone());
        }
        let label = options.label.as_ref().filter(|label| label.len() <= Note::MAX_LABEL).cloned();
        let note = (label.is_some() || shape != Shape::Even)
            .then(|| Box::new(Note { label, shape, ..Note::default() }));
        Request { task, call, note, deadline: self.settings.deadline, cargo: None }
    }
}

#[cold]
fn refusal(call: &Call, sequence: u64, cause: &Error) -> Error {
    Error::new(cause.kind(), format!("{} was refused: {cause}", call.quote(sequence, None)))
}
