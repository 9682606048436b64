//! Real partitions: all packets are dropped, in a network namespace of the test's own.

use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use async_ccl::{Device, ErrorKind, Group, Transport};

use super::rig::*;
use crate::common::fails_with;

const INSIDE: &str = "TEST_IN_NAMESPACE";

/// Runs `line`, and returns what it prints.
fn shell(line: &str) -> Vec<u8> {
    let output = Command::new("sh").args(["-c", line]).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    output.stdout
}

/// Runs this test again in a new namespace, where it runs `body`.
fn in_namespace(body: fn()) {
    if env::var_os(INSIDE).is_some() {
        shell("ip link set lo up");
        return crate::common::watch_blocking(body);
    }
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net"]).arg(env::current_exe().unwrap()).env(INSIDE, "");
    command.args([thread::current().name().unwrap(), "--exact", "--ignored"]);
    let output = command.output().expect("cannot run unshare");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// Rank 0 recovers alone during a partition of this length. Returns both ranks once it is over.
fn outlast_partition(length: Duration) -> (Group, Group) {
    let builder = Group::builder().transport(Transport::Tcp).recovery_wait(SOON);
    let ranks = builder.blocking_local(&[Device::host(), Device::host()]).unwrap();
    let [mut lower, upper] = ranks.try_into().unwrap();
    // With bytes unacknowledged, the upper rank's kernel would notice the partition by itself.
    eventually(|| shell("ss -Htn | awk '$3 != 0'").is_empty().then_some(()));
    shell("tc qdisc add dev lo root blackhole");
    recover_to(&mut lower, &[0]);
    thread::sleep(length);
    shell("tc qdisc del dev lo root");
    (lower, upper)
}

#[test]
#[ignore = "needs unshare, iproute2 and user namespaces"]
fn the_other_half_learns_that_it_was_left_out() {
    in_namespace(|| {
        let (_lower, mut upper) = outlast_partition(Duration::from_secs(3));
        fails_with(ErrorKind::Unavailable, upper.blocking_recover());
        let is_final = |error: async_ccl::Error| error.ranks() == [1];
        eventually(|| is_final(upper.blocking_recover().unwrap_err()).then_some(()));
    });
}

#[test]
#[ignore = "needs unshare, iproute2 and user namespaces, and takes 35 s"]
fn a_connection_that_one_kernel_gave_up_on_is_not_taken_for_an_exit() {
    in_namespace(|| {
        // The kernel now gives up after seconds, and not after a quarter of an hour.
        fs::write("/proc/sys/net/ipv4/tcp_retries2", "4").unwrap();
        let (_lower, mut upper) = outlast_partition(Duration::from_secs(31));
        // Its first message is answered with a reset.
        blames(ErrorKind::Unavailable, &[0], upper.blocking_recover());
    });
}
