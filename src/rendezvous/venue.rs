//! The store that a meeting uses, whoever provides it, and what it means when it fails.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::address::{Master, is_link_local};
use super::job::Job;
use super::roll::Roll;
use super::signpost::Signpost;
use super::store::Supplied;
use super::tcp::{Client, Server, keep_trying, serve_on_first};
use super::time::{Backoff, Deadline, GRACE};
use super::{Endpoints, UniqueId};
use crate::error::{Error, ErrorKind, Result};
use crate::transport::relay::Relay;

/// Ranks with the same time limit reach their deadlines about this close together.
const STAGGER: Duration = Duration::from_secs(1);

/// The most keys in one request, which keeps requests small however large the group.
pub(super) const BATCH: usize = 512;

/// Where to meet.
#[derive(Clone, Debug)]
pub(super) enum Place {
    Master(Master),
    Job(Job),
    Id(UniqueId),
    Supplied(Supplied),
    Switch(Endpoints),
}

/// This rank's access to the store. Values are never empty, so an empty one is a missing key.
#[derive(Debug)]
pub(super) struct Venue {
    place: Place,
    link: Link,
    /// The store at a [`Place::Master`] or a [`Place::Job`], if this rank serves it.
    server: Option<Server>,
    _signpost: Option<Signpost>,
    /// The way to a [`Place::Switch`].
    pub(super) relay: Option<Arc<Relay>>,
}

#[derive(Debug)]
enum Link {
    Tcp(Client),
    Supplied(Supplied, Backoff),
}

impl Venue {
    /// Starts the store if that is this rank's job, and connects to it.
    pub(super) async fn enter(place: Place, rank: usize, deadline: Deadline) -> Result<Self> {
        let (mut server, mut signpost, mut relay) = (None, None, None);
        let blame =
            |error| if place.is_served_by_rank_0() && rank > 0 { no_host(error) } else { error };
        let link = match &place {
            Place::Supplied(store) => Link::Supplied(store.clone(), Supplied::backoff()),
            Place::Id(id) => {
                let client = timeout_at(deadline.at() + GRACE, id.connect()).await;
                Link::Tcp(client.map_err(|_| silent(&place, deadline))??)
            }
            Place::Switch(endpoints) => {
                let (found, client) = endpoints.connect(deadline).await?;
                relay = Some(found);
                Link::Tcp(client)
            }
            Place::Master(master) => {
                let name = master.to_string();
                if !master.served_by_launcher && rank == 0 {
                    let resolved = keep_trying(&name, deadline, || master.resolve()).await?;
                    server = Some(serve_on_first(&master.listen_on(&resolved))?);
                }
                let connect = || async { Client::connect(&master.resolve().await?).await };
                Link::Tcp(keep_trying(&name, deadline, connect).await.map_err(blame)?)
            }
            Place::Job(job) => {
                if rank == 0 {
                    let served = job.serve(deadline).await?;
                    (server, signpost) = (Some(served.0), served.1);
                }
                let client = keep_trying(&job.to_string(), deadline, || job.connect()).await;
                Link::Tcp(client.map_err(blame)?)
            }
        };
        Ok(Self { place, link, server, _signpost: signpost, relay })
    }

    /// The place, if a store that has gone from it may be followed by another.
    pub(super) fn reusable_place(&self) -> Option<Place> {
        matches!(self.place, Place::Master(_) | Place::Job(_)).then(|| self.place.clone())
    }

    /// This host's address on its way to the store, unless that is loopback.
    pub(super) fn own_ip(&self) -> Option<IpAddr> {
        self.client().and_then(|client| outward(client.local.ip()))
    }

    /// The store's address as this host sees it, unless that is loopback.
    pub(super) fn store_ip(&self) -> Option<IpAddr> {
        self.client().and_then(|client| outward(client.server.ip()))
    }

    fn client(&self) -> Option<&Client> {
        match &self.link {
            Link::Tcp(client) => Some(client),
            Link::Supplied(..) => None,
        }
    }

    pub(super) async fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        match &mut self.link {
            Link::Tcp(client) => client.set(key, value).await,
            Link::Supplied(store, _) => store.set(key, value).await,
        }
    }

    pub(super) async fn get(&mut self, key: &str) -> io::Result<Vec<u8>> {
        Ok(self.get_many(&[key.to_owned()]).await?.concat())
    }

    pub(super) async fn get_many(&mut self, keys: &[String]) -> io::Result<Vec<Vec<u8>>> {
        match &mut self.link {
            Link::Tcp(client) => {
                let mut values = Vec::with_capacity(keys.len());
                for batch in keys.chunks(BATCH) {
                    values.extend(client.get_many(batch).await?);
                }
                Ok(values)
            }
            Link::Supplied(store, _) => store.get_many(keys).await,
        }
    }

    /// Returns when all `keys` exist, or at `limit`.
    pub(super) async fn wait(&mut self, keys: &[String], limit: Instant) -> io::Result<()> {
        match &mut self.link {
            Link::Tcp(client) => {
                for batch in keys.chunks(BATCH) {
                    client.wait(batch, limit).await?;
                    if Instant::now() >= limit {
                        break;
                    }
                }
                Ok(())
            }
            Link::Supplied(store, backoff) => store.wait(keys, limit, backoff).await,
        }
    }

    /// The error for a deadline that passed with only the ranks in `roll` present.
    pub(super) fn expired(&self, roll: &Roll, deadline: Deadline) -> Error {
        let mut message = format!("start-up passed its {:?} deadline: {roll}", deadline.length());
        if let (Place::Master(master), Some(server)) = (&self.place, &self.server)
            && master.is_ambiguous()
            && server.address().ip().is_loopback()
        {
            message += &format!(
                ". Other hosts cannot reach the store, because {master} means {} here: for a job \
                 on several hosts, set LOCAL_WORLD_SIZE or give MASTER_ADDR as an IP address",
                server.address(),
            );
        }
        Error::blaming(ErrorKind::DeadlineExceeded, roll.absent(), message)
    }

    /// The error for a store that failed, or ran out of time, when `roll` was last known.
    pub(super) async fn failed(&self, cause: io::Error, roll: &Roll, deadline: Deadline) -> Error {
        let place = &self.place;
        // A rank that serves the store takes it along when its own deadline passes. The ranks
        // that it waited for are to blame for that.
        if self.client().is_some() && deadline.remaining() < STAGGER {
            sleep_until(deadline.at()).await;
        }
        if deadline.has_passed() {
            let expired = self.expired(roll, deadline);
            let message = format!("{expired}, as far as is known: {place} failed: {cause}");
            return Error::blaming(expired.kind(), roll.absent(), message);
        }
        if place.is_served_by_rank_0() && self.server.is_none() {
            let message = format!("rank 0 left during start-up and closed {place}; {roll}");
            return Error::blaming(ErrorKind::PeerLost, [0], message);
        }
        let message = format!("{place} failed during start-up: {cause}; {roll}");
        Error::new(ErrorKind::Unavailable, message)
    }

    /// Leaves after a failure. If the store is in this process, which may be about to exit, the
    /// other ranks first get a moment to read the cause.
    pub(super) async fn leave(self) {
        drop(self.link);
        let server = match &self.place {
            Place::Id(id) => id.server(),
            _ => self.server.as_ref(),
        };
        if let Some(server) = server {
            let _ = timeout(GRACE, server.deserted()).await;
        }
    }
}

impl Place {
    fn is_served_by_rank_0(&self) -> bool {
        matches!(self, Self::Master(Master { served_by_launcher: false, .. }) | Self::Job(_))
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Master(master) => write!(f, "the store at {master}"),
            Self::Job(job) => write!(f, "the store at {job}"),
            Self::Id(id) => write!(f, "the unique id's store at {}", id.address()),
            Self::Supplied(_) => f.write_str("the store"),
            Self::Switch(_) => f.write_str("the switch"),
        }
    }
}

/// Stops `talk`, which watches the deadline itself, if the store does not let it.
pub(super) async fn unless_stuck<T>(
    deadline: Deadline,
    talk: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let stuck = |_| io::Error::new(io::ErrorKind::TimedOut, "it does not answer");
    timeout_at(deadline.at() + GRACE, talk).await.map_err(stuck)?
}

fn outward(ip: IpAddr) -> Option<IpAddr> {
    Some(ip.to_canonical())
        .filter(|&ip| !ip.is_loopback() && !ip.is_unspecified() && !is_link_local(ip))
}

fn silent(place: &Place, deadline: Deadline) -> Error {
    let message = format!("{place} did not answer within {:?}", deadline.length());
    Error::new(ErrorKind::DeadlineExceeded, message)
}

/// Blames rank 0 for a store that never appeared.
fn no_host(error: Error) -> Error {
    if error.kind() != ErrorKind::DeadlineExceeded {
        return error;
    }
    let message = format!("rank 0 had not joined, so it is not known who else had: {error}");
    Error::blaming(error.kind(), [0], message)
}
