//! What failed operations leave on the ranges that they write.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::range_map::RangeMap;
use crate::error::{Error, Result};

/// What a buffer holds where operations on it failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Contents {
    /// What it held before: the failed operations wrote nothing.
    Intact,
    /// Any mixture of old, new and partial values.
    Undefined,
}

/// A device or a peer that was not seen to stop before its operation retired.
pub(crate) trait Straggler: Send + Sync {
    /// Once false it stays so, and all that it wrote is visible. This does not block.
    fn may_write(&self) -> bool;

    /// Whether it is a thread of this process. Writing to what it reads would then be a data race.
    fn is_in_process(&self) -> bool {
        false
    }
}

/// What a failed operation did to the ranges that it writes.
#[derive(Clone)]
pub(crate) struct Damage {
    contents: Contents,
    stragglers: Vec<Arc<dyn Straggler>>,
    /// An overwrite that a device was given before this may have come before the last write.
    unordered_until: Option<Instant>,
}

impl Damage {
    pub(crate) const NONE: Self =
        Self { contents: Contents::Intact, stragglers: Vec::new(), unordered_until: None };
    pub(crate) const DONE: Self =
        Self { contents: Contents::Undefined, stragglers: Vec::new(), unordered_until: None };

    /// The ranges can be neither overwritten, cleared nor freed while any of these may write.
    pub(crate) fn ongoing(stragglers: Vec<Arc<dyn Straggler>>) -> Self {
        Self { stragglers, ..Self::DONE }
    }

    /// Like [`ongoing`](Self::ongoing), for a writer that work on the device has not waited for.
    pub(crate) fn unordered(straggler: Arc<dyn Straggler>) -> Self {
        Self { unordered_until: Some(Instant::now()), ..Self::ongoing(vec![straggler]) }
    }

    fn add(&mut self, more: &Self) {
        if more.contents == Contents::Undefined {
            self.contents = more.contents;
        }
        self.unordered_until = self.unordered_until.max(more.unordered_until);
        self.stragglers.retain(|straggler| straggler.may_write());
        self.stragglers.extend_from_slice(&more.stragglers);
    }
}

#[derive(Clone)]
struct Mark {
    cause: Error,
    damage: Damage,
}

/// The marks on one buffer. Ranges are in bytes, and never empty.
#[derive(Default)]
pub(super) struct Marks {
    ranges: RangeMap<Option<Mark>>,
    readers: Vec<Reader>,
}

/// A straggler of an operation that only read a range.
struct Reader {
    straggler: Arc<dyn Straggler>,
    bytes: Range<usize>,
    cause: Error,
}

impl Reader {
    fn forbids_writing(&self) -> bool {
        self.straggler.is_in_process() && self.straggler.may_write()
    }
}

impl Marks {
    pub(super) const EVERYWHERE: Range<usize> = 0..usize::MAX;

    pub(super) fn is_empty(&self) -> bool {
        self.ranges.len() == 0 && !self.has_readers_in_process()
    }

    pub(super) fn has_readers_in_process(&self) -> bool {
        self.readers.iter().any(Reader::forbids_writing)
    }

    fn within(&self, bytes: Range<usize>) -> impl Iterator<Item = &Mark> {
        self.ranges.overlapping(bytes).flatten()
    }

    /// Fails with the cause of the first mark in `bytes`.
    pub(super) fn check_read(&self, bytes: Range<usize>) -> Result<()> {
        self.within(bytes).next().map_or(Ok(()), |mark| Err(mark.cause.clone()))
    }

    /// Fails if a straggler may still write to `bytes`, or read them within this process.
    pub(super) fn check_overwrite(&self, bytes: Range<usize>) -> Result<()> {
        let overlaps = |it: &Range<usize>| it.start < bytes.end && bytes.start < it.end;
        if let Some(reader) =
            self.readers.iter().find(|it| overlaps(&it.bytes) && it.forbids_writing())
        {
            return Err(reader.cause.clone());
        }
        let is_held = |mark: &&Mark| mark.damage.stragglers.iter().any(|one| one.may_write());
        self.within(bytes).find(is_held).map_or(Ok(()), |mark| Err(mark.cause.clone()))
    }

    /// Fails if an overwrite of `bytes` that a device was given at `launched` may not have been last.
    pub(super) fn check_order(&self, bytes: Range<usize>, launched: Instant) -> Result<()> {
        let is_later = |mark: &&Mark| mark.damage.unordered_until >= Some(launched);
        self.within(bytes).find(is_later).map_or(Ok(()), |mark| Err(mark.cause.clone()))
    }

    /// Marks `bytes`. Where there is a mark already, its cause stands.
    pub(super) fn set(&mut self, bytes: Range<usize>, cause: &Error, damage: &Damage) {
        self.ranges.update(bytes, |mark| {
            let fresh = || Mark { cause: cause.clone(), damage: Damage::NONE };
            mark.get_or_insert_with(fresh).damage.add(damage);
        });
    }

    pub(super) fn add_readers(&mut self, bytes: Range<usize>, cause: &Error, damage: &Damage) {
        self.readers.retain(|reader| reader.straggler.may_write());
        let reader = |straggler| Reader { straggler, bytes: bytes.clone(), cause: cause.clone() };
        self.readers.extend(damage.stragglers.iter().cloned().map(reader));
    }

    pub(super) fn has_readers(&self) -> bool {
        self.readers.iter().any(|reader| reader.straggler.may_write())
    }

    pub(super) fn clear(&mut self, bytes: Range<usize>) {
        self.ranges.retain_in(bytes, |_| false);
    }

    /// What the marked ranges hold, taken together.
    pub(super) fn contents(&self) -> Contents {
        match self.within(Self::EVERYWHERE).all(|mark| mark.damage.contents == Contents::Intact) {
            true => Contents::Intact,
            false => Contents::Undefined,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    impl Straggler for AtomicBool {
        fn may_write(&self) -> bool {
            self.load(SeqCst)
        }

        fn is_in_process(&self) -> bool {
            true
        }
    }

    #[test]
    fn a_range_that_a_thread_still_reads_can_be_read_but_not_written() {
        let (mut marks, reading) = (Marks::default(), Arc::new(AtomicBool::new(true)));
        marks.add_readers(4..8, &Error::invalid("cause"), &Damage::ongoing(vec![reading.clone()]));
        assert!(marks.check_read(0..8).is_ok() && marks.check_overwrite(0..4).is_ok());
        assert!(marks.check_overwrite(0..5).is_err() && !marks.is_empty());
        reading.store(false, SeqCst);
        assert!(marks.check_overwrite(0..8).is_ok() && marks.is_empty());
    }

    #[test]
    fn a_straggler_holds_its_range_under_the_first_cause_until_it_stops() {
        let (mut marks, writing) = (Marks::default(), Arc::new(AtomicBool::new(true)));
        marks.set(0..8, &Error::invalid("first"), &Damage::NONE);
        assert_eq!(marks.contents(), Contents::Intact);
        marks.set(4..12, &Error::invalid("second"), &Damage::ongoing(vec![writing.clone()]));
        marks.set(0..12, &Error::invalid("third"), &Damage::NONE);

        assert_eq!(marks.contents(), Contents::Undefined);
        assert!(marks.check_overwrite(0..4).is_ok());
        assert_eq!(marks.check_overwrite(0..5).unwrap_err().to_string(), "first");
        assert_eq!(marks.check_overwrite(11..20).unwrap_err().to_string(), "second");
        writing.store(false, SeqCst);
        assert!(marks.check_overwrite(Marks::EVERYWHERE).is_ok());
        assert!(marks.check_read(11..20).is_err());
    }
}
