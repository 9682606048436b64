//! torchrun, whose variables `async-ccl run` and many others set too.

use super::{Launch, Launcher, Master, Place, Variables, count, given_address};
use crate::error::{Error, Result};

pub(super) const FAMILY: [&str; 4] = ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"];

pub(super) const TORCHRUN: Launcher = Launcher {
    // Job scripts export the other three for whichever launcher they call.
    sign: |variables| variables.get("RANK"),
    rank: &["RANK"],
    size: &["WORLD_SIZE"],
    local_rank: &["LOCAL_RANK"],
    local_size: |variables| count(variables, "LOCAL_WORLD_SIZE"),
    place,
};

fn place(variables: Variables<'_>, launch: &Launch) -> Result<Place> {
    let (Some(host), Some(port)) = given_address(variables)? else {
        return Err(Error::invalid("RANK needs both MASTER_ADDR and MASTER_PORT"));
    };
    let agent = variables.get("TORCHELASTIC_USE_AGENT_STORE");
    let served_by_launcher = agent.is_some_and(|agent| agent.value == "True");
    Ok(Place::Master(Master { served_by_launcher, ..launch.placement.master(host, port) }))
}
