//! The faults that users can make in their own tests.

use std::thread;
use std::time::Instant;

use async_ccl::testing::Faults;
use async_ccl::{ErrorKind, ReduceOp};

use super::rig::*;
use crate::common::{MOMENT, assert_mentions};

#[test]
fn a_delayed_rank_is_only_late() {
    in_process(|mut ranks: [_; 3]| {
        let start = Instant::now();
        Faults::new(&ranks[1]).delay(MOMENT);
        assert_healthy(&mut ranks);
        assert!(start.elapsed() >= MOMENT);
    });
}

#[test]
fn a_paused_rank_looks_stopped() {
    in_process(|[mut ours, mut theirs]| {
        let faults = Faults::new(&theirs);
        faults.pause();
        let unheard = theirs.barrier().deadline(MOMENT / 2);
        let error = ours.barrier().deadline(MOMENT).synchronize();
        assert_mentions(blames(ErrorKind::DeadlineExceeded, &[1], error), &["does not answer"]);
        assert!(!unheard.is_completed());
        faults.resume();
        blames(ErrorKind::DeadlineExceeded, &[1], theirs.barrier().synchronize());
    });
}

#[test]
fn what_a_paused_rank_does_is_not_heard_until_it_resumes() {
    in_process(|[mut ours, mut theirs]| {
        let faults = Faults::new(&theirs);
        faults.pause();
        theirs.barrier().cancel();
        let work = ours.barrier();
        assert_pending(&work);
        faults.resume();
        blames(ErrorKind::Cancelled, &[1], work.synchronize());
        assert_healthy(&mut [ours, theirs]);
    });
}

#[test]
fn a_killed_rank_looks_dead_and_the_rest_recover() {
    in_process(|mut ranks: [_; 3]| {
        let faults = Faults::new(&ranks[0]);
        faults.pause();
        let works = ranks.each_mut().map(|rank| rank.all_reduce(&mut filled(1, 9), ReduceOp::Sum));
        faults.kill();
        for work in works {
            blames(ErrorKind::PeerLost, &[0], work.synchronize());
        }
        let [dead, survivors @ ..] = &mut ranks;
        assert_eq!(dead.blocking_recover().unwrap_err().kind(), ErrorKind::Unavailable);
        thread::scope(|scope| {
            for rank in survivors {
                scope.spawn(|| recover_to(rank, &[1, 2]));
            }
        });
    });
}
