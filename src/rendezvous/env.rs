//! The variables that launchers set.

use std::ffi::OsString;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::address::{Host, Master, Spread};
use super::venue::Place;
use super::{Endpoints, Invitation, MAX_RANKS};
use crate::error::{Error, Result};

/// Reads the environment through `lookup`. Returns `None` if no launcher has been here.
pub(super) fn read(lookup: &dyn Fn(&str) -> Option<OsString>) -> Result<Option<Invitation>> {
    let variables = Variables(lookup);
    match variables.get("ASYNC_CCL_SWITCH") {
        Some(endpoints) => switch(&endpoints, &variables).map(Some),
        None => torch(&variables),
    }
}

/// A job that meets at a switch. Each cluster may have a launcher that knows only its own ranks.
fn switch(endpoints: &Variable, variables: &Variables<'_>) -> Result<Invitation> {
    let needs = |by: &Variable, name| {
        let missing = || Error::invalid(format!("the environment has {} but not {name}", by.name));
        variables.get(name).ok_or_else(missing)
    };
    let token = needs(endpoints, "ASYNC_CCL_TOKEN")?;
    let launched = needs(endpoints, "WORLD_SIZE")?;
    let mut size = launched.number(1..=MAX_RANKS)?;
    let mut rank = needs(endpoints, "RANK")?.number(0..=size - 1)?;

    if let Some(list) = variables.get("ASYNC_CCL_CLUSTER_SIZES") {
        let sizes = list.value.split([',', ' ']).filter(|size| !size.is_empty());
        let sizes = sizes.map(|size| size.parse().ok().filter(|it| (1..=MAX_RANKS).contains(it)));
        let sizes = Option::<Vec<usize>>::from_iter(sizes)
            .filter(|sizes| (1..=MAX_RANKS).contains(&sizes.iter().sum()))
            .ok_or_else(|| {
                list.refuse(format!("a list like `8,4`, of {MAX_RANKS} ranks at most"))
            })?;
        let cluster = needs(&list, "ASYNC_CCL_CLUSTER")?.number(0..=sizes.len() - 1)?;
        if sizes[cluster] != size {
            let wanted = format!("{}, which {} gives cluster {cluster}", sizes[cluster], list.name);
            return Err(launched.refuse(wanted));
        }
        (rank, size) = (rank + sizes[..cluster].iter().sum::<usize>(), sizes.iter().sum());
    }
    Ok(Invitation::with_switch(Endpoints::new(&endpoints.value, &token.value), rank, size))
}

/// The variables of torchrun, which `async-ccl run` sets too.
fn torch(variables: &Variables<'_>) -> Result<Option<Invitation>> {
    let family = variables.family(["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])?;
    let Some([rank, size, host, port]) = family else { return Ok(None) };
    let size = size.number(1..=MAX_RANKS)?;
    let rank = rank.number(0..=size - 1)?;
    let port = port.number(1..=u16::MAX)?;
    let host = Host::parse(&host.value)
        .ok_or_else(|| host.refuse("a host name or an IP address, without a port"))?;

    let local_size = variables.get("LOCAL_WORLD_SIZE").map(|local| local.number(1..=usize::MAX));
    let spread = match local_size.transpose()? {
        Some(local_size) if local_size == size => Spread::OneHost,
        Some(local_size) if local_size < size => Spread::SeveralHosts,
        _ => Spread::Unknown,
    };
    let agent = variables.get("TORCHELASTIC_USE_AGENT_STORE");
    let served_by_launcher = agent.is_some_and(|agent| agent.value == "True");
    let place = Place::Master(Master { host, port, spread, served_by_launcher });
    Ok(Some(Invitation { rank, size, place }))
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    /// A variable that is blank counts as unset.
    fn get(&self, name: &'static str) -> Option<Variable> {
        let value = self.0(name)?.to_string_lossy().trim().to_owned();
        (!value.is_empty()).then_some(Variable { name, value })
    }

    /// Variables that must be set all together or not at all.
    fn family<const N: usize>(&self, names: [&'static str; N]) -> Result<Option<[Variable; N]>> {
        let (set, missing): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| self.get(name).is_some());
        if !set.is_empty() && !missing.is_empty() {
            return Err(Error::invalid(format!(
                "the environment has {} but not {}: set them all to join other ranks, or none to \
                 run alone",
                set.join(", "),
                missing.join(", "),
            )));
        }
        Ok(Vec::from_iter(set.into_iter().filter_map(|name| self.get(name))).try_into().ok())
    }
}

struct Variable {
    name: &'static str,
    value: String,
}

impl Variable {
    fn number<T: FromStr + PartialOrd + Display>(&self, range: RangeInclusive<T>) -> Result<T> {
        let number = self.value.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| {
            self.refuse(format!("a whole number from {} to {}", range.start(), range.end()))
        })
    }

    fn refuse(&self, wanted: impl Display) -> Error {
        Error::invalid(format!("{} is `{}`, but must be {wanted}", self.name, self.value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    const GOOD: [(&str, &str); 4] =
        [("RANK", "1"), ("WORLD_SIZE", " 4\n"), ("MASTER_ADDR", "node0"), ("MASTER_PORT", "29500")];

    /// Later pairs win.
    fn parse(pairs: &[(&str, &str)]) -> Result<Option<Invitation>> {
        read(&|name| pairs.iter().rfind(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    fn master_with(name: &str, value: &str) -> Result<Master> {
        match parse(&[&GOOD[..], &[(name, value)]].concat())? {
            Some(Invitation { rank: 1, size: 4, place: Place::Master(master) }) => Ok(master),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn no_variables_mean_no_invitation() {
        assert!(parse(&[]).unwrap().is_none());
        assert!(parse(&[("RANK", ""), ("LOCAL_WORLD_SIZE", "2")]).unwrap().is_none());
    }

    #[test]
    fn missing_variables_are_named() {
        let error = parse(&[GOOD[0], GOOD[2]]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains("but not WORLD_SIZE, MASTER_PORT:"), "{error}");
    }

    #[test]
    fn bad_values_are_quoted() {
        for (name, value) in [
            ("RANK", "4"),
            ("RANK", "-1"),
            ("WORLD_SIZE", "0"),
            ("WORLD_SIZE", "1025"),
            ("MASTER_PORT", "0"),
            ("MASTER_PORT", "65536"),
            ("MASTER_ADDR", "node0:29500"),
            ("MASTER_ADDR", "[::1"),
            ("LOCAL_WORLD_SIZE", "two"),
        ] {
            let error = master_with(name, value).unwrap_err();
            assert!(error.to_string().starts_with(&format!("{name} is `{value}`")), "{error}");
        }
    }

    #[test]
    fn a_switch_takes_the_place_of_the_master_and_may_renumber_the_ranks() {
        let switch = [GOOD[0], GOOD[1], ("ASYNC_CCL_SWITCH", "relay:1"), ("ASYNC_CCL_TOKEN", "t")];
        let with = |sizes, cluster| {
            let more = [("ASYNC_CCL_CLUSTER_SIZES", sizes), ("ASYNC_CCL_CLUSTER", cluster)];
            let found = parse(&[&switch[..], &more].concat()).map_err(|error| error.to_string());
            found.map(|it| it.map(|it| (it.rank, it.size, matches!(it.place, Place::Switch(_)))))
        };
        assert_eq!(with("", "7"), Ok(Some((1, 4, true))));
        assert_eq!(with("2, 4,3,", "1"), Ok(Some((3, 9, true))));
        for (sizes, cluster, start) in [
            ("2,4", "0", "WORLD_SIZE is `4`"),
            ("2,4", "2", "ASYNC_CCL_CLUSTER is `2`"),
            ("2,4", "", "the environment has ASYNC_CCL_CLUSTER_SIZES but not ASYNC_CCL_CLUSTER"),
            (",", "0", "ASYNC_CCL_CLUSTER_SIZES is"),
            ("4,0", "0", "ASYNC_CCL_CLUSTER_SIZES is"),
            ("4,1021", "0", "ASYNC_CCL_CLUSTER_SIZES is"),
        ] {
            assert!(with(sizes, cluster).unwrap_err().starts_with(start), "{sizes}, {cluster}");
        }
        assert!(parse(&switch[..3]).unwrap_err().to_string().ends_with("but not ASYNC_CCL_TOKEN"));
    }

    #[test]
    fn only_true_selects_the_launchers_store() {
        for (value, expected) in [("True", true), ("False", false), ("true", false), ("1", false)] {
            let master = master_with("TORCHELASTIC_USE_AGENT_STORE", value).unwrap();
            assert_eq!(master.served_by_launcher, expected);
        }
    }

    #[test]
    fn the_local_size_tells_how_many_hosts_there_are() {
        assert_eq!(master_with("LOCAL_WORLD_SIZE", "4").unwrap().spread, Spread::OneHost);
        assert_eq!(master_with("LOCAL_WORLD_SIZE", "2").unwrap().spread, Spread::SeveralHosts);
        assert_eq!(master_with("LOCAL_WORLD_SIZE", "").unwrap().spread, Spread::Unknown);
    }

    #[test]
    fn any_text_gives_a_valid_invitation_or_names_a_variable() {
        let mut rng = fastrand::Rng::with_seed(4);
        let pieces = ["0", "1", "7", "99999999999", "-", "+", " ", ":", "[", "]", ".", "é", "\0"];
        for _ in 0..5000 {
            let value = String::from_iter((0..rng.u8(1..6)).filter_map(|_| rng.choice(pieces)));
            let name = GOOD[rng.usize(..4)].0;
            match parse(&[&GOOD[..], &[("RANK", "0"), (name, &value)]].concat()) {
                Ok(found) => assert!(found.is_some_and(|it| it.rank < it.size && it.size <= 1024)),
                Err(error) => assert!(error.to_string().contains(name), "{error}"),
            }
        }
    }
}
