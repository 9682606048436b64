//! Which launcher started this process, and what its variables say.
//!
//! Rank and size come from one launcher, never a mixture. Launchers run inside each other and
//! leave their variables behind, so they are tried from the innermost: torchrun, Paddle, Open MPI,
//! MPICH, and last Slurm.

pub(super) mod host_list;
mod mpi;
mod paddle;
mod slurm;
#[cfg(test)]
mod tests;
mod torch;

use super::MAX_RANKS;
use super::address::{Host, Master, Spread};
use super::variables::{Variable, Variables};
use super::venue::Place;
use crate::error::Result;

/// Where a launcher has put this process. It is known before joining, so it can pick the device.
///
/// ```no_run
/// use async_ccl::{Device, Group, Placement};
///
/// let local_rank = Placement::from_env()?.and_then(|placement| placement.local_rank());
/// let device = Device::cuda(local_rank.unwrap_or(0))?;
/// let world = Group::blocking_from_env(&device)?;
/// # Ok::<(), async_ccl::Error>(())
/// ```
///
/// The launcher may be `async-ccl run`, torchrun, `paddle.distributed.launch`, the `mpirun` of Open
/// MPI or MPICH, Slurm's `srun`, or any other that sets `RANK` and `WORLD_SIZE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    rank: usize,
    size: usize,
    local_rank: Option<usize>,
    local_size: Option<usize>,
}

impl Placement {
    /// Reads the launcher's variables. Returns `None` if no launcher started this process.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) names a missing or bad variable.
    pub fn from_env() -> Result<Option<Self>> {
        Ok(Launch::detect(Variables::REAL)?.map(|launch| launch.placement))
    }

    /// This process's number among all that the launcher started, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many processes the launcher started.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's number on its host, if the launcher says. It is meant as a device's index: a
    /// launcher that shows each process only its own device may give 0 to all of them.
    pub fn local_rank(&self) -> Option<usize> {
        self.local_rank
    }

    /// How many of the processes are on this host, if the launcher says.
    pub fn local_size(&self) -> Option<usize> {
        self.local_size
    }

    fn spread(&self) -> Spread {
        match self.local_size {
            Some(local_size) if local_size == self.size => Spread::OneHost,
            Some(local_size) if local_size < self.size => Spread::SeveralHosts,
            _ => Spread::Unknown,
        }
    }

    /// A store that rank 0 serves.
    fn master(&self, host: Host, port: u16) -> Master {
        Master { host, port, spread: self.spread(), served_by_launcher: false }
    }
}

/// What one launcher calls things. Of several names for one thing, the first that is set counts.
struct Launcher {
    /// The variable that shows this launcher to have started the process, if it has.
    sign: fn(Variables<'_>) -> Option<Variable>,
    rank: &'static [&'static str],
    size: &'static [&'static str],
    local_rank: &'static [&'static str],
    local_size: fn(Variables<'_>) -> Result<Option<usize>>,
    /// Where the ranks meet.
    place: fn(Variables<'_>, &Launch) -> Result<Place>,
}

const LAUNCHERS: [&Launcher; 5] =
    [&torch::TORCHRUN, &paddle::PADDLE, &mpi::OPEN_MPI, &mpi::MPICH, &slurm::SLURM];

/// The start of this process by a launcher.
pub(super) struct Launch {
    launcher: &'static Launcher,
    sign: Variable,
    /// The variable that gave the size.
    pub(super) size: Variable,
    pub(super) placement: Placement,
}

impl Launch {
    pub(super) fn detect(variables: Variables<'_>) -> Result<Option<Self>> {
        let found = LAUNCHERS.into_iter().find_map(|it| Some((it, (it.sign)(variables)?)));
        let Some((launcher, sign)) = found else { return Ok(None) };

        let size_variable = variables.needed(&sign, launcher.size)?;
        let size = size_variable.number(1..=MAX_RANKS)?;
        let rank = variables.needed(&sign, launcher.rank)?.number(0..=size - 1)?;
        let local_rank = variables.any(launcher.local_rank).map(|it| it.number(0..=MAX_RANKS - 1));
        let (local_rank, local_size) = (local_rank.transpose()?, (launcher.local_size)(variables)?);
        let placement = Placement { rank, size, local_rank, local_size };
        Ok(Some(Self { launcher, sign, size: size_variable, placement }))
    }

    /// Like [`detect`](Self::detect), for ranks that need a [`place`](Self::place). Some of
    /// torchrun's variables without the rest are then an error, unless another launcher is there.
    pub(super) fn detect_whole(variables: Variables<'_>) -> Result<Option<Self>> {
        let launch = Self::detect(variables);
        if matches!(launch, Ok(None)) || (torch::TORCHRUN.sign)(variables).is_some() {
            variables.family(torch::FAMILY)?;
        }
        launch
    }

    /// Where the ranks meet.
    pub(super) fn place(&self, variables: Variables<'_>) -> Result<Place> {
        (self.launcher.place)(variables, self)
    }
}

/// The number of ranks in the variable `name`, if it is set.
fn count(variables: Variables<'_>, name: &'static str) -> Result<Option<usize>> {
    variables.get(name).map(|count| count.number(1..=MAX_RANKS)).transpose()
}

/// What `MASTER_ADDR` and `MASTER_PORT` say. They count under every launcher.
fn given_address(variables: Variables<'_>) -> Result<(Option<Host>, Option<u16>)> {
    let host = variables.get("MASTER_ADDR").map(|host| {
        Host::parse(&host.value)
            .ok_or_else(|| host.refuse("a host name or an IP address, without a port"))
    });
    let port = variables.get("MASTER_PORT").map(|port| port.number(1..=u16::MAX));
    Ok((host.transpose()?, port.transpose()?))
}
