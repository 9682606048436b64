//! The signals that the launcher acts on, as one stream.

use std::io;
use std::task::Poll;

use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

/// These end the job.
pub const ENDING: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

/// These are only passed on to the ranks.
const PASSING: [Signal; 4] = [Signal::USR1, Signal::USR2, Signal::TSTP, Signal::CONT];

pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    /// Listens for the signals above and for `SIGCHLD`.
    pub fn listen() -> io::Result<Self> {
        let wanted = ENDING.into_iter().chain(PASSING).chain([Signal::CHILD]);
        wanted
            // A job under `nohup` must survive its terminal.
            .filter(|&signal| !(signal == Signal::HUP && is_ignored(signal)))
            .map(|signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?)))
            .collect::<io::Result<_>>()
            .map(Self)
    }

    /// The next signal to arrive. Cancel safe.
    pub async fn next(&mut self) -> Signal {
        std::future::poll_fn(|cx| {
            for (signal, listener) in &mut self.0 {
                if listener.poll_recv(cx).is_ready() {
                    return Poll::Ready(*signal);
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Waits for a signal that ends the job, and drops the others. Cancel safe.
    pub async fn next_ending(&mut self) -> Signal {
        loop {
            let signal = self.next().await;
            if ENDING.contains(&signal) {
                return signal;
            }
        }
    }
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: All zeros is a valid `sigaction`, and given no new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal.as_raw(), std::ptr::null(), &mut current);
        current.sa_sigaction == libc::SIG_IGN
    }
}
