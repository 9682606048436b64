//! Runs plans in random orders, with room for one piece per link and loans read as late as
//! possible. A cell of the simulated memory stands for [`GRAIN`] bytes.

use std::ops::Range;

use super::*;

type Memory = [Vec<u64>; 2];

struct Rank {
    plan: Plan,
    memory: Memory,
    sent: Vec<usize>,
    taken: usize,
}

enum Piece {
    Copied(Vec<u64>),
    Lent(Span),
}

fn cells(span: Span) -> Range<usize> {
    span.start / GRAIN..(span.start + span.len) / GRAIN
}

fn read(memory: &Memory, span: Span) -> Vec<u64> {
    memory[span.buffer][cells(span)].to_vec()
}

fn span(buffer: usize, cells: usize) -> Span {
    Span { buffer, start: 0, len: cells * GRAIN }
}

fn input(rank: usize, cell: usize) -> u64 {
    (rank as u64 + 1) << 32 | cell as u64
}

/// Not commutative, so that it shows the order of a reduction.
fn fold(values: impl Iterator<Item = u64>) -> u64 {
    values.fold(0, |sum, value| sum.wrapping_mul(1_000_003).wrapping_add(value))
}

/// Returns every rank's memory at the end, and the most bytes that any rank sent.
fn simulate(size: usize, len: usize, plan: impl Fn(usize) -> Plan) -> (Vec<Memory>, usize) {
    let mut rng = fastrand::Rng::with_seed((size * len) as u64);
    let mut ranks = Vec::from_iter((0..size).map(|rank| Rank {
        plan: plan(rank),
        memory: [(0..len).map(|cell| input(rank, cell)).collect(), vec![0; len]],
        sent: vec![0; size],
        taken: 0,
    }));
    let mut links = Vec::from_iter((0..size * size).map(|_| None::<Piece>));
    let mut traffic = vec![0; size];
    let mut moves = Vec::from_iter((0..size).flat_map(|me| (0..size).map(move |peer| (me, peer))));

    while ranks.iter().any(|rank| rank.taken < rank.plan.rounds()) {
        rng.shuffle(&mut moves);
        let mut moved = false;
        for &(me, peer) in &moves {
            let Rank { plan, memory, sent, taken } = &mut ranks[me];
            if peer != me {
                let (round, link) = (sent[peer], &mut links[me * size + peer]);
                let span = plan.sends(round, peer);
                if round < plan.rounds()
                    && plan.needs(round) <= *taken
                    && (span.len == 0 || link.is_none())
                {
                    if span.len > 0 {
                        let lend = plan.may_lend() && rng.bool();
                        *link = Some(if lend {
                            Piece::Lent(span)
                        } else {
                            Piece::Copied(read(memory, span))
                        });
                    }
                    traffic[me] += span.len;
                    sent[peer] += 1;
                    moved = true;
                }
                continue;
            }
            let (plan, round) = (plan.clone(), *taken);
            let arrived =
                |from: usize| plan.takes(round, from).len == 0 || links[from * size + me].is_some();
            if round == plan.rounds()
                || !(0..size).all(|p| p == me || (sent[p] > round && arrived(p)))
            {
                continue;
            }
            let senders = (0..size).filter(|&from| plan.takes(round, from).len > 0);
            let pieces = Vec::from_iter(senders.map(|from| match links[from * size + me].take() {
                Some(Piece::Copied(data)) => (from, data),
                Some(Piece::Lent(span)) => (from, read(&ranks[from].memory, span)),
                None => (from, read(&ranks[me].memory, plan.sends(round, me))),
            }));
            for (from, data) in &pieces {
                let span = plan.takes(round, *from);
                let target = &mut ranks[me].memory[span.buffer][cells(span)];
                target.copy_from_slice(data);
                if plan.round(round) == Round::Reduce {
                    for (cell, target) in target.iter_mut().enumerate() {
                        *target = fold(pieces.iter().map(|(_, data)| data[cell]));
                    }
                    break;
                }
            }
            ranks[me].taken += 1;
            moved = true;
        }
        assert!(moved, "deadlock with {size} ranks and {len} cells");
    }
    assert!(links.iter().all(Option::is_none), "a piece was never taken");
    (ranks.into_iter().map(|rank| rank.memory).collect(), traffic.into_iter().max().unwrap())
}

fn layouts() -> impl Iterator<Item = Layout> {
    [1, 2, 3, 4, 5, 7, 8, 9, 33]
        .into_iter()
        .flat_map(|size| [false, true].map(|networked| Layout { size, networked }))
}

#[test]
fn all_reduce_folds_in_rank_order_in_place_or_not() {
    for layout in layouts() {
        for len in [0, 1, 5, 200, 4097, 8192, 20_001] {
            let dst = |rank: usize| rank % 2;
            let plan = |rank| Plan::all_reduce(rank, layout, span(0, len), span(dst(rank), len));
            let want = Vec::from_iter(
                (0..len).map(|cell| fold((0..layout.size).map(|rank| input(rank, cell)))),
            );
            for (rank, memory) in simulate(layout.size, len, plan).0.iter().enumerate() {
                assert!(memory[dst(rank)] == want, "rank {rank} of {layout:?}, {len} cells");
            }
        }
    }
}

#[test]
fn a_large_all_reduce_sends_the_fewest_possible_bytes() {
    for layout in layouts().filter(|layout| layout.size.is_power_of_two()) {
        let whole = span(0, 1 << 15);
        let (_, traffic) =
            simulate(layout.size, 1 << 15, |rank| Plan::all_reduce(rank, layout, whole, whole));
        assert_eq!(traffic, 2 * (layout.size - 1) * whole.len / layout.size, "{layout:?}");
    }
}

#[test]
fn reduce_scatter_in_place_leaves_the_other_shares() {
    for layout in layouts().filter(|layout| layout.size < 10) {
        let (size, each) = (layout.size, 5000);
        let from = Parts::Consecutive(span(0, each));
        let plan = |rank| Plan::reduce(rank, layout, from.clone(), from.of(rank));
        for (rank, memory) in simulate(size, size * each, plan).0.iter().enumerate() {
            let reduced = |cell| fold((0..size).map(|rank| input(rank, cell)));
            let want = (0..size * each)
                .map(|cell| if cell / each == rank { reduced(cell) } else { input(rank, cell) });
            assert!(memory[0].iter().copied().eq(want), "rank {rank} of {layout:?}");
        }
    }
}

#[test]
fn ranks_with_different_numbers_of_rounds_still_pair_up() {
    const SLOT: usize = 9000;
    let count = |from: usize, to: usize| [0, 1, SLOT, 2500][(from + 2 * to) % 4];
    let slot =
        |buffer, index: usize, len| Span { start: index * SLOT * GRAIN, ..span(buffer, len) };
    for layout in layouts().filter(|layout| layout.size < 10) {
        let size = layout.size;
        let plan = |me| {
            let from =
                Parts::Listed((0..size).map(|peer| slot(0, peer, count(me, peer))).collect());
            let to = Parts::Listed((0..size).map(|peer| slot(1, peer, count(peer, me))).collect());
            Plan::exchange(me, layout, from, to)
        };
        for (me, memory) in simulate(size, size * SLOT, plan).0.iter().enumerate() {
            for (cell, &value) in memory[1].iter().enumerate() {
                let (peer, at) = (cell / SLOT, cell % SLOT);
                assert_eq!(
                    value,
                    if at < count(peer, me) { input(peer, me * SLOT + at) } else { 0 }
                );
            }
        }
    }
}
