//! Finding rank 0's store when the launcher names the job but reserves no port.
//!
//! On one host, the kernel picks the port and a [signpost](super::signpost) tells it. Across hosts,
//! the job's name gives a few ports, and rank 0 takes the first that is free. Either way the store
//! holds a key made from the name, so that no rank settles in another job's.

use std::net::SocketAddr;
use std::ops::Range;
use std::{fmt, io};

use futures::future::select_ok;
use sha2::{Digest, Sha256};

use super::address::{Host, LOOPBACK, Master, Spread};
use super::signpost::{self, Signpost};
use super::tcp::{Client, Server, keep_trying, serve_on_first};
use super::time::Deadline;
use crate::error::{Error, Result};

/// Below the ports that Linux gives to outgoing connections, and below PyTorch's 29500.
const PORTS: Range<u16> = 20_000..29_000;
/// How many of them a job may use.
const CHOICES: usize = 4;

#[derive(Clone, Debug)]
pub(super) struct Job {
    /// A hash of its name.
    id: u128,
    /// Where the store may be, best first. Empty if there is a signpost.
    pub(super) choices: Vec<Master>,
}

impl Job {
    /// A job with all its ranks here, and a `name` that no other job here has.
    pub(super) fn on_this_host(name: &str) -> Self {
        match signpost::IS_SUPPORTED {
            true => Self { id: hash(name), choices: Vec::new() },
            false => Self::on(name, Host::Ip(LOOPBACK), None, Spread::OneHost),
        }
    }

    /// A job whose rank 0 is on `host`.
    pub(super) fn on(name: &str, host: Host, port: Option<u16>, spread: Spread) -> Self {
        let id = hash(name);
        let derive =
            |choice| PORTS.start + ((id >> (32 * choice)) as u32 % PORTS.len() as u32) as u16;
        let ports = port.map_or_else(|| (0..CHOICES).map(derive).collect(), |port| vec![port]);
        let master = |port| Master { host: host.clone(), port, spread, served_by_launcher: false };
        Self { id, choices: ports.into_iter().map(master).collect() }
    }

    /// Starts the store, as rank 0.
    pub(super) async fn serve(&self, deadline: Deadline) -> Result<(Server, Option<Signpost>)> {
        let place = self.to_string();
        if self.choices.is_empty() {
            let server = self.serve_on(&[SocketAddr::new(LOOPBACK, 0)])?;
            // That of this rank's last join may not be down yet.
            let raise = || async { Signpost::raise(self.id, server.address().port()) };
            let signpost = keep_trying(&place, deadline, raise).await?;
            return Ok((server, Some(signpost)));
        }
        let mut failure = Error::invalid("the store has no address");
        for master in &self.choices {
            let resolved = keep_trying(&place, deadline, || master.resolve()).await?;
            match self.serve_on(&master.listen_on(&resolved)) {
                Ok(server) => return Ok((server, None)),
                Err(error) => failure = error,
            }
        }
        let advice = format!("{failure}. Set MASTER_PORT to a port that is free on this host");
        Err(failure.reworded(failure.kind(), advice))
    }

    fn serve_on(&self, addresses: &[SocketAddr]) -> Result<Server> {
        let server = serve_on_first(addresses)?;
        server.set(&self.key(), &[]).map_err(|cause| Error::os("start the store", cause))?;
        Ok(server)
    }

    /// Looks for the store once. All choices are tried together, since a stranger may be silent.
    pub(super) async fn connect(&self) -> io::Result<Client> {
        if self.choices.is_empty() {
            let port = signpost::read(self.id).await?;
            return self.connect_to(&[SocketAddr::new(LOOPBACK, port)]).await;
        }
        let tries = self
            .choices
            .iter()
            .map(|master| Box::pin(async move { self.connect_to(&master.resolve().await?).await }));
        // A stranger's wish for TLS is no reason to give up.
        select_ok(tries).await.map(|(client, _)| client).map_err(io::Error::other)
    }

    async fn connect_to(&self, addresses: &[SocketAddr]) -> io::Result<Client> {
        let mut client = Client::connect(addresses).await?;
        match client.get(&self.key()).await? {
            Some(_) => Ok(client),
            None => Err(io::Error::other("another job's store is there")),
        }
    }

    fn key(&self) -> String {
        format!("async-ccl/job/{:032x}", self.id)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, others)) = self.choices.split_first() else {
            return f.write_str("this job's socket on this host");
        };
        write!(f, "{first}")?;
        others.iter().try_for_each(|other| write!(f, " or :{}", other.port))
    }
}

fn hash(name: &str) -> u128 {
    let digest = Sha256::digest(name);
    digest[..16].iter().fold(0, |id, &byte| id << 8 | u128::from(byte))
}
