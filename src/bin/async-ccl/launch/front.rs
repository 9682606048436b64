//! The process that the user started, and its tie to the supervisor.

use std::io::{self, PipeReader, PipeWriter};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use anyhow::{Result, bail};
use rustix::process::{Pid, Signal, getpid, kill_process, setsid};

use super::family::{Family, Reaped};
use super::signals::Signals;

/// Which side of the fork this is.
pub enum Role {
    Front(Front),
    /// Holds a pipe that reaches its end when the front is gone.
    Supervisor(PipeReader),
}

pub struct Front {
    supervisor: Pid,
    /// Inherits the ranks if the supervisor is killed.
    family: Family,
    _lifeline: PipeWriter,
}

/// Forks the supervisor. The process must have one thread.
pub fn split() -> io::Result<Role> {
    let (reader, writer) = io::pipe()?;
    let family = Family::adopt_orphans();
    // SAFETY: `launch` runs before any thread has started, so the child inherits no lock that
    // another thread holds, and may do all that its parent could.
    let forked = unsafe { libc::fork() };
    if forked < 0 {
        return Err(io::Error::last_os_error());
    }
    match Pid::from_raw(forked) {
        Some(supervisor) => Ok(Role::Front(Front { supervisor, family, _lifeline: writer })),
        None => {
            setsid()?;
            Ok(Role::Supervisor(reader))
        }
    }
}

impl Front {
    /// Passes signals to the supervisor until it exits, and returns its exit code.
    pub async fn wait(mut self) -> Result<ExitCode> {
        let mut signals = Signals::listen()?;
        let status = loop {
            match self.family.reap() {
                Reaped::Child(pid, status) if pid == self.supervisor => break status,
                Reaped::Child(..) => {}
                Reaped::NotYet => self.pass_on(signals.next().await)?,
                Reaped::NoChildren => bail!("the supervisor's exit status was lost"),
            }
        };
        if status.signal().is_some() {
            self.family.kill();
            bail!("the supervisor ended with {status}, so the ranks were killed");
        }
        Ok(super::exit_code(status))
    }

    fn pass_on(&self, signal: Signal) -> io::Result<()> {
        if signal != Signal::CHILD {
            kill_process(self.supervisor, signal)?;
        }
        if signal == Signal::TSTP {
            // The shell is waiting to see this process stop.
            kill_process(getpid(), Signal::STOP)?;
        }
        Ok(())
    }
}
