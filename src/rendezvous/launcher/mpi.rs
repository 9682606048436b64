//! The `mpirun` of Open MPI and of MPICH. Neither tells the ranks an address.

use std::fs;
use std::os::unix::process::parent_id;

use super::{Host, Launch, Launcher, Place, Spread, Variables, count, given_address, slurm};
use crate::error::{Error, Result};
use crate::rendezvous::address::LOOPBACK;
use crate::rendezvous::job::Job;

pub(super) const OPEN_MPI: Launcher = Launcher {
    sign: |variables| variables.any(&["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"]),
    rank: &["OMPI_COMM_WORLD_RANK"],
    size: &["OMPI_COMM_WORLD_SIZE"],
    local_rank: &["OMPI_COMM_WORLD_LOCAL_RANK"],
    local_size: |variables| count(variables, "OMPI_COMM_WORLD_LOCAL_SIZE"),
    place: |variables, launch| {
        // Version 4 has only 16 bits of hash in the namespace, but each job has its own server.
        let server = variables.get("PMIX_SERVER_URI2").map(|it| it.value).unwrap_or_default();
        let job = variables.get("PMIX_NAMESPACE").map(|it| format!("{} {server}", it.value));
        place(variables, launch, job, "-x MASTER_ADDR=node0 -x MASTER_PORT=29500")
    },
};

pub(super) const MPICH: Launcher = Launcher {
    sign: |variables| {
        // `srun --mpi=pmi2` sets these too, and its own variables say more.
        let is_srun =
            variables.get("MPI_LOCALRANKID").is_none() && (slurm::SLURM.sign)(variables).is_some();
        variables.any(&["PMI_RANK", "PMI_SIZE", "PMI_ID"]).filter(|_| !is_srun)
    },
    rank: &["PMI_RANK"],
    size: &["PMI_SIZE"],
    local_rank: &["MPI_LOCALRANKID"],
    local_size: |variables| count(variables, "MPI_LOCALNRANKS"),
    place: |variables, launch| {
        place(variables, launch, None, "-genv MASTER_ADDR node0 -genv MASTER_PORT 29500")
    },
};

/// `job` is the launcher's name for the job, and `options` are its way to pass an address.
fn place(
    variables: Variables<'_>,
    launch: &Launch,
    job: Option<String>,
    options: &str,
) -> Result<Place> {
    let placement = &launch.placement;
    let spread = if placement.size == 1 { Spread::OneHost } else { placement.spread() };
    let (host, port) = given_address(variables)?;
    let missing = match (&host, port) {
        (None, None) => "MASTER_ADDR and MASTER_PORT",
        (None, Some(_)) => "MASTER_ADDR",
        (Some(_), _) => "MASTER_PORT",
    };
    let why = match (host, port, spread) {
        (Some(host), Some(port), _) => return Ok(Place::Master(placement.master(host, port))),
        (None, Some(port), Spread::OneHost) => {
            return Ok(Place::Master(placement.master(Host::Ip(LOOPBACK), port)));
        }
        (_, None, Spread::OneHost) => match job.or_else(|| launching_process(launch.sign.name)) {
            Some(job) => return Ok(Place::Job(Job::on_this_host(&job))),
            None => "this process cannot see its launcher, which tells one job from another",
        },
        (.., Spread::SeveralHosts) => "this job is on several hosts",
        (.., Spread::Unknown) => "the launcher does not say that this job is on one host",
    };
    Err(Error::invalid(format!(
        "{why}, so it needs {missing}. Give the host of rank 0 and a free port there, as in \
         `mpirun {options} ...`"
    )))
}

/// A name for the process that started this host's ranks, giving each of them `variable`.
///
/// It is the nearest ancestor that did not have the variable from its own start, so wrappers such
/// as `sh -c` are passed over. There is none in sight from inside a PID namespace.
fn launching_process(variable: &str) -> Option<String> {
    let prefix = format!("{variable}=");
    let mut pid = parent_id();
    while pid != 0 {
        let read = |file| fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let stat = String::from_utf8_lossy(&read("stat")).into_owned();
        let (name, fields) = stat.rsplit_once(')').unwrap_or_default();
        let field = |number: usize| fields.split_whitespace().nth(number - 3);

        let mut environment = read("environ");
        if name.ends_with("(hydra_pmi_proxy") {
            // MPICH's launcher has it too if another launcher started that one.
            environment.clear();
        }
        if !environment.split(|&byte| byte == 0).any(|pair| pair.starts_with(prefix.as_bytes())) {
            let namespace = fs::read_link("/proc/self/ns/pid").unwrap_or_default();
            let started = field(22).unwrap_or_default();
            return Some(format!("{} {pid} {started}", namespace.display()));
        }
        pid = field(4)?.parse().ok()?;
    }
    None
}
