//! The variables that launchers set.

use std::ffi::OsString;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::address::{Host, Master, Spread};
use super::venue::Place;
use super::{Invitation, MAX_RANKS};
use crate::error::{Error, Result};

/// Reads the environment through `lookup`. Returns `None` if no launcher has been here.
pub(super) fn read(lookup: &dyn Fn(&str) -> Option<OsString>) -> Result<Option<Invitation>> {
    torch(&Variables(lookup))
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
