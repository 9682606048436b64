//! Carries the ranks' output to the launcher's own, in whole lines and bounded memory.
//!
//! One task reads each pipe, and one thread writes for them all. So lines never mix, even when
//! both streams go to one file, and a slow reader holds up the ranks but not the supervisor.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

/// A longer line is broken into lines of this many bytes.
const MAX_LINE: usize = 64 << 10;

/// How long a silent pipe is kept open after the job, for a process that could not be killed.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Sink {
    Stdout,
    Stderr,
}

pub struct Output {
    lines: mpsc::Sender<(Sink, Vec<u8>)>,
    /// Yields each sink's first error, and ends when the writer does.
    errors: mpsc::UnboundedReceiver<io::Error>,
    relays: JoinSet<()>,
    job_ended: watch::Sender<bool>,
}

impl Output {
    pub fn start() -> io::Result<Self> {
        let (lines, mut queue) = mpsc::channel::<(Sink, Vec<u8>)>(16);
        let (report, errors) = mpsc::unbounded_channel();
        std::thread::Builder::new().name("output".into()).spawn(move || {
            let mut sinks: [Box<dyn Write>; 2] = [Box::new(io::stdout()), Box::new(io::stderr())];
            while let Some((sink, bytes)) = queue.blocking_recv() {
                let sink = &mut sinks[sink as usize];
                if let Err(error) = sink.write_all(&bytes).and_then(|()| sink.flush()) {
                    *sink = Box::new(io::sink());
                    let _ = report.send(error);
                }
            }
        })?;
        Ok(Self { lines, errors, relays: JoinSet::new(), job_ended: watch::Sender::new(false) })
    }

    /// Copies `pipe` to `sink`, with `label` before each line.
    pub fn relay(&mut self, pipe: impl Into<OwnedFd>, sink: Sink, label: &str) -> io::Result<()> {
        let mut pipe = pipe::Receiver::from_owned_fd(pipe.into())?;
        let mut labeller = Labeller::new(label);
        let lines = self.lines.clone();
        let mut job_ended = self.job_ended.subscribe();
        self.relays.spawn(async move {
            let mut chunk = vec![0; 16 << 10];
            loop {
                let abandoned = async {
                    let _ = job_ended.wait_for(|&ended| ended).await;
                    tokio::time::sleep(LINGER).await;
                };
                let length = tokio::select! {
                    biased;
                    read = pipe.read(&mut chunk) => read.unwrap_or(0),
                    () = abandoned => 0,
                };
                if length == 0 {
                    let _ = lines.send((sink, labeller.finish())).await;
                    return;
                }
                let _ = lines.send((sink, labeller.push(&chunk[..length]))).await;
            }
        });
        Ok(())
    }

    /// Queues a message of the launcher's own, without waiting.
    pub fn note(&mut self, message: impl Display) {
        let (lines, line) = (self.lines.clone(), note(message));
        self.relays.spawn(async move {
            let _ = lines.send(line).await;
        });
    }

    /// Waits until a write fails. What follows for that sink is dropped. Cancel safe.
    pub async fn broken(&mut self) -> Option<io::Error> {
        self.errors.recv().await
    }

    /// Writes out all that the ranks left, and then `last_words`.
    pub async fn finish(mut self, last_words: Vec<String>) -> io::Result<()> {
        self.job_ended.send_replace(true);
        self.relays.join_all().await;
        for message in last_words {
            let _ = self.lines.send(note(message)).await;
        }
        drop(self.lines);
        let mut result = Ok(());
        while let Some(error) = self.errors.recv().await {
            result = result.and(Err(error));
        }
        result
    }
}

fn note(message: impl Display) -> (Sink, Vec<u8>) {
    (Sink::Stderr, format!("async-ccl: {message}\n").into_bytes())
}

/// Turns a stream of bytes into whole, labelled lines.
struct Labeller {
    label: String,
    /// The line so far. Between calls it is no longer than [`MAX_LINE`].
    partial: Vec<u8>,
}

impl Labeller {
    fn new(label: &str) -> Self {
        Self { label: label.to_owned(), partial: Vec::new() }
    }

    /// Returns the lines that `bytes` complete.
    fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut lines = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let text = piece.strip_suffix(b"\n");
            self.partial.extend_from_slice(text.unwrap_or(piece));
            while self.partial.len() > MAX_LINE {
                // Break between characters, in case this is UTF-8.
                let start = (MAX_LINE - 3..=MAX_LINE).rfind(|&at| self.partial[at] & 0xc0 != 0x80);
                self.emit(start.unwrap_or(MAX_LINE), &mut lines);
            }
            if text.is_some() {
                self.emit(self.partial.len(), &mut lines);
            }
        }
        lines
    }

    /// Returns the last line, if it had no end.
    fn finish(mut self) -> Vec<u8> {
        if self.partial.is_empty() { Vec::new() } else { self.push(b"\n") }
    }

    fn emit(&mut self, length: usize, lines: &mut Vec<u8>) {
        lines.extend_from_slice(self.label.as_bytes());
        lines.extend(self.partial.drain(..length));
        lines.push(b'\n');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label(input: &[u8], chunk: usize) -> Vec<u8> {
        let mut labeller = Labeller::new("> ");
        let mut output = Vec::new();
        for bytes in input.chunks(chunk) {
            output.extend(labeller.push(bytes));
            assert!(labeller.partial.len() <= MAX_LINE);
        }
        output.extend(labeller.finish());
        output
    }

    #[test]
    fn lines_do_not_depend_on_how_reads_fall() {
        let input = b"one\n\n\xff\0\r\nlast";
        for chunk in 1..=input.len() {
            assert_eq!(label(input, chunk), b"> one\n> \n> \xff\0\r\n> last\n");
        }
        assert_eq!(label(b"", 1), b"");
    }

    #[test]
    fn the_longest_line_stays_whole() {
        let line = "x".repeat(MAX_LINE) + "\n";
        assert_eq!(label(line.as_bytes(), 4096), format!("> {line}").as_bytes());
    }

    #[test]
    fn an_endless_line_is_broken_between_characters() {
        let input = "€".repeat(MAX_LINE);
        let output = String::from_utf8(label(input.as_bytes(), 5000)).unwrap();
        let pieces: Vec<_> = output.lines().map(|line| line.strip_prefix("> ").unwrap()).collect();
        assert_eq!(pieces.len(), 4);
        assert_eq!(pieces.concat(), input);
    }
}
