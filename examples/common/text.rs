//! The bytes to train on, and the examples drawn from them.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::model::{CONTEXT, Example};

/// No more of a file than this is read: a short run would not get to see the rest.
const LIMIT: u64 = 64 << 20;

/// At least one byte. The end wraps round to the start, so any length gives whole examples.
pub struct Text {
    bytes: Vec<u8>,
    pub description: String,
}

impl Text {
    /// Reads `path`, or without one this repository's README and manual.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            return Self::manual().context("cannot read the default text; give one with --data");
        };
        let bytes = read(path)?;
        let description = match bytes.len() {
            1 => format!("the one byte of {}", path.display()),
            len if len as u64 == LIMIT => format!("the first 64 MiB of {}", path.display()),
            len => format!("{len} bytes of {}", path.display()),
        };
        Ok(Self { bytes, description })
    }

    fn manual() -> Result<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let pages = fs::read_dir(root.join("docs"))?.map(|entry| Ok(entry?.path()));
        let mut pages = pages.collect::<Result<Vec<PathBuf>>>()?;
        pages.retain(|page| page.extension().is_some_and(|extension| extension == "md"));
        pages.sort();

        let mut bytes = Vec::new();
        for page in [root.join("README.md")].iter().chain(&pages).filter(|page| page.is_file()) {
            bytes.extend(fs::read(page)?);
        }
        ensure!(!bytes.is_empty(), "{} has no manual", root.display());
        Ok(Self { description: format!("{} bytes of README.md and docs/", bytes.len()), bytes })
    }

    /// Random passages that depend on `seed` alone, and so are the same on every rank.
    pub fn passages<const LEN: usize>(&self, seed: u64) -> impl Iterator<Item = [u8; LEN]> {
        let mut random = fastrand::Rng::with_seed(seed);
        std::iter::repeat_with(move || {
            let start = random.usize(..self.bytes.len());
            std::array::from_fn(|offset| self.bytes[(start + offset) % self.bytes.len()])
        })
    }

    /// Examples made of such passages.
    pub fn sample(&self, seed: u64, count: usize) -> Vec<Example> {
        let example = |[context @ .., next]: [u8; CONTEXT + 1]| Example { context, next };
        self.passages(seed).take(count).map(example).collect()
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let name = path.display();
    let unreadable = || format!("cannot read {name}");
    let metadata = fs::metadata(path).with_context(unreadable)?;
    ensure!(!metadata.is_dir(), "{name} is a directory; give one file");
    ensure!(
        metadata.is_file(),
        "{name} is not a regular file, which each rank must be able to read"
    );

    let mut bytes = Vec::new();
    let file = File::open(path).with_context(unreadable)?;
    file.take(LIMIT).read_to_end(&mut bytes).with_context(unreadable)?;
    ensure!(!bytes.is_empty(), "{name} is empty, so there is nothing to train on");
    Ok(bytes)
}
