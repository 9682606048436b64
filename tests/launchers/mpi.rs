//! The `mpirun` of Open MPI and of MPICH.

use std::fs::File;
use std::io::Write;
use std::process::Command;

use rustix::fs::{CWD, Mode, mkfifoat};

use crate::program::Program;
use crate::{PROGRAM, assert_greeted, assert_trained, hello, train};

fn open_mpi(ranks: usize) -> Command {
    let mut command = Command::new("mpirun.openmpi");
    command.args(["--allow-run-as-root", "--oversubscribe", "-n", &ranks.to_string()]);
    command
}

fn mpich(ranks: usize) -> Command {
    let mut command = Command::new("mpirun.mpich");
    command.args(["-n", &ranks.to_string()]);
    command
}

fn runs_our_programs(mpirun: fn(usize) -> Command) {
    assert_greeted(Program::run(mpirun(4).arg(hello())).text(), 4);
    assert_trained(Program::run(mpirun(3).args(train())).text(), 3);

    // It joins several times.
    let check = Program::run(mpirun(3).args([PROGRAM, "check", "--ranks", "3"]));
    assert_eq!(check.text().matches("join").count(), 1, "{}", check.text());

    // A rank that has initialised MPI cannot be lost without the job.
    if cfg!(feature = "mpi") {
        let check =
            Program::run(mpirun(2).args(["env", "ASYNC_CCL_BACKEND=mpi", PROGRAM, "check"]));
        assert!(check.text().contains("\nlost rank           skipped"), "{}", check.text());
    }
}

/// One job runs from start to end while another is waiting for its last rank.
fn keeps_two_jobs_apart(mpirun: fn(usize) -> Command, rank: &str) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("gate");
    mkfifoat(CWD, &path, Mode::RWXU).unwrap();
    let mut gate = File::options().read(true).write(true).open(&path).unwrap();

    // Each rank has a shell of its own for a parent, and rank 1 has two.
    let script = format!(
        r#"if [ ${rank} = 0 ]; then echo ready; "$0"; else read go <"$1"; sh -c '"$0" && :' "$0"; fi && :"#
    );
    let waiting = Program::start(mpirun(2).args(["sh", "-c", &script]).arg(hello()).arg(&path));
    assert_eq!(waiting.line(), "ready");
    let twice =
        Program::run(mpirun(3).args(["sh", "-c", r#""$0" >/dev/null && "$0" && :"#]).arg(hello()));
    assert_greeted(twice.text(), 3);
    writeln!(gate).unwrap();
    assert_greeted(waiting.finish().text(), 2);
}

#[test]
#[ignore = "needs Open MPI"]
fn open_mpi_runs_our_programs() {
    runs_our_programs(open_mpi);
}

#[test]
#[ignore = "needs MPICH"]
fn mpich_runs_our_programs() {
    runs_our_programs(mpich);
}

#[test]
#[ignore = "needs Open MPI"]
fn two_open_mpi_jobs_do_not_collide() {
    keeps_two_jobs_apart(open_mpi, "OMPI_COMM_WORLD_RANK");
}

#[test]
#[ignore = "needs MPICH"]
fn two_mpich_jobs_do_not_collide() {
    keeps_two_jobs_apart(mpich, "PMI_RANK");
}

#[test]
#[ignore = "needs MPICH"]
fn mpich_on_two_hosts_says_what_to_pass() {
    let hosts = ["-launcher", "fork", "-hosts", "127.0.0.1,127.0.0.2"];
    let refused = Program::run(mpich(2).args(hosts).arg(hello()));
    assert!(!refused.status.success());
    assert!(refused.stderr.contains("-genv MASTER_ADDR node0 -genv MASTER_PORT"), "{refused:?}");

    let (port, _reserved) = crate::variables::reserve_port();
    let address = ["-genv", "MASTER_ADDR", "127.0.0.1", "-genv", "MASTER_PORT", &port];
    assert_greeted(Program::run(mpich(2).args(hosts).args(address).arg(hello())).text(), 2);
}
