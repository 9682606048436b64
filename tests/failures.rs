//! Ranks that die, stall, disagree, cancel and leave, on both transports: nothing hangs, and no
//! `Ok` comes with wrong data.

mod common;

mod failures {
    mod aborts;
    mod cancellation;
    mod deadlines;
    mod faults;
    #[cfg(target_os = "linux")]
    mod hub;
    mod kills;
    #[cfg(target_os = "linux")]
    mod leaks;
    mod leaving;
    mod messages;
    mod mismatches;
    mod operation;
    #[cfg(target_os = "linux")]
    mod partitions;
    mod record;
    mod recovery;
    mod rig;
    mod stops;
    mod stress;
    mod teams;
}
