//! One rank's part in a collective, as sends, receives and local work. It knows no MPI.
//!
//! Two ranks list the messages between them in the same order and with the same lengths, so these
//! match without tags. Every reduction is one fold in rank order, whatever its length.

use crate::call::{Call, OpKind};
use crate::memory::Region;

/// The longest message. MPI counts in `int`.
const MAX_MESSAGE: usize = 8 << 20;
/// Shares begin at multiples of this, so that they hold whole elements.
const GRAIN: usize = 64;
/// The work is shared out, at the price of a second round, if a rank would otherwise send or
/// receive more than this.
const MAX_DIRECT: usize = 64 << 10;

pub(super) enum Step {
    /// Starts a send to a rank of the group.
    Send(usize, Region),
    /// Starts a receive.
    Recv(usize, Region),
    /// Waits for all that have been started.
    Wait,
    Copy {
        dst: Region,
        src: Region,
    },
    Reduce {
        dst: Region,
        sources: Vec<Region>,
    },
}

/// What a rank gives to each rank, and where it puts what comes from each.
pub(super) struct Operands {
    pub(super) sources: Vec<Region>,
    pub(super) targets: Vec<Region>,
}

/// The bytes of scratch memory that a group of `size` needs.
pub(super) fn scratch_len(size: usize) -> usize {
    size * piece_len(size)
}

/// The most bytes of one peer that are reduced in a round.
fn piece_len(size: usize) -> usize {
    ((2 << 20) / size.next_power_of_two()).clamp(32 << 10, 512 << 10)
}

/// The steps of `rank`. No step touches memory that a send or receive is writing, or writes to
/// what one is reading, and the last is a [`Step::Wait`].
pub(super) fn steps(call: &Call, operands: &Operands, rank: usize, scratch: Region) -> Vec<Step> {
    let Operands { sources, targets } = operands;
    let size = sources.len();
    let mut schedule = Schedule { rank, size, piece: piece_len(size), scratch, steps: Vec::new() };
    let len = call.element.zip(call.count).map_or(0, |(element, count)| count * element.size());
    let is_large = len.saturating_mul(size - 1) > MAX_DIRECT;
    match (call.kind, call.rank) {
        (OpKind::AllReduce | OpKind::Reduce, root) if is_large => {
            schedule.reduce_in_shares(sources[root.unwrap_or(rank)], targets[rank], root);
        }
        _ if call.op.is_some() => schedule.reduce(sources, targets[rank]),
        (OpKind::Broadcast | OpKind::SyncVars, Some(root)) if is_large => {
            schedule.broadcast_in_shares(sources[rank], targets[root], root);
        }
        _ => schedule.exchange(sources, targets),
    }
    schedule.steps.push(Step::Wait);
    schedule.steps
}

struct Schedule {
    rank: usize,
    size: usize,
    piece: usize,
    scratch: Region,
    steps: Vec<Step>,
}

impl Schedule {
    /// One round, in which everything goes straight to where it belongs.
    fn exchange(&mut self, sources: &[Region], targets: &[Region]) {
        self.others().for_each(|peer| self.recv(peer, targets[peer]));
        self.others().for_each(|peer| self.send(peer, sources[peer]));
        self.copy(targets[self.rank], sources[self.rank]);
    }

    /// The root deals shares to the others, who pass them on. No rank sends more than the data.
    fn broadcast_in_shares(&mut self, src: Region, dst: Region, root: usize) {
        let takers = self.size - 1;
        let share_of = |data, rank: usize| share(data, rank - usize::from(rank > root), takers);
        if self.rank == root {
            self.others().for_each(|peer| self.send(peer, share_of(src, peer)));
            return self.copy(dst, src);
        }
        let own = share_of(dst, self.rank);
        self.recv(root, own);
        self.steps.push(Step::Wait);
        for peer in self.others().filter(|&peer| peer != root) {
            self.recv(peer, share_of(dst, peer));
            self.send(peer, own);
        }
    }

    /// A round for each piece, in which every rank that has a `dst` reduces all of it.
    fn reduce(&mut self, sources: &[Region], dst: Region) {
        let (piece, longest) = (self.piece, sources.iter().map(|source| source.len()).max());
        for index in 0..longest.unwrap_or(0).div_ceil(piece) {
            self.fold(|peer| part(sources[peer], index, piece), part(dst, index, piece));
        }
    }

    /// For each chunk of one piece per rank, every rank reduces a share and sends the result to
    /// `root`, or to all, beside the next chunk's pieces. A rank sends at most `2 (n - 1) / n` times
    /// the data.
    fn reduce_in_shares(&mut self, src: Region, dst: Region, root: Option<usize>) {
        let Self { rank, size, piece, .. } = *self;
        let takes = |rank| root.is_none_or(|root| root == rank);
        for index in 0..src.len().div_ceil(piece * size) {
            let [src, dst] = [src, dst].map(|whole| part(whole, index, piece * size));
            let own = match takes(rank) {
                true => share(dst, rank, size),
                false => self.slot(rank, share(src, rank, size).len()),
            };
            self.fold(|peer| share(src, peer, size), own);
            for peer in self.others() {
                self.recv(peer, share(dst, peer, size));
                if takes(peer) {
                    self.send(peer, own);
                }
            }
        }
    }

    /// Sends each rank its `source`, and reduces what all send here into `dst`, which may be empty.
    fn fold(&mut self, source: impl Fn(usize) -> Region, dst: Region) {
        self.others().for_each(|peer| self.recv(peer, self.slot(peer, dst.len())));
        self.others().for_each(|peer| self.send(peer, source(peer)));
        self.steps.push(Step::Wait);
        if dst.len() > 0 {
            let arrived =
                |rank| if rank == self.rank { source(rank) } else { self.slot(rank, dst.len()) };
            self.steps.push(Step::Reduce { dst, sources: (0..self.size).map(arrived).collect() });
        }
    }

    /// The scratch memory for a piece from `rank`.
    fn slot(&self, rank: usize, len: usize) -> Region {
        part(self.scratch, rank, self.piece).slice(0..len)
    }

    /// The other ranks, starting after this one so that not everybody serves rank 0 first.
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.size).chain(0..self.rank)
    }

    fn send(&mut self, peer: usize, data: Region) {
        self.steps.extend(messages(data).map(|message| Step::Send(peer, message)));
    }

    fn recv(&mut self, peer: usize, data: Region) {
        self.steps.extend(messages(data).map(|message| Step::Recv(peer, message)));
    }

    fn copy(&mut self, dst: Region, src: Region) {
        self.steps.extend((dst.len() > 0).then_some(Step::Copy { dst, src }));
    }
}

/// None for no bytes.
fn messages(data: Region) -> impl Iterator<Item = Region> {
    (0..data.len().div_ceil(MAX_MESSAGE)).map(move |index| part(data, index, MAX_MESSAGE))
}

/// Part `index`, counting in parts of `len` bytes. The last is short, and later ones empty.
fn part(whole: Region, index: usize, len: usize) -> Region {
    let bound = |index: usize| (index * len).min(whole.len());
    whole.slice(bound(index)..bound(index + 1))
}

/// Share `index` of `count` nearly even ones.
fn share(whole: Region, index: usize, count: usize) -> Region {
    part(whole, index, whole.len().div_ceil(count).next_multiple_of(GRAIN))
}
