//! Values on disjoint ranges, changed in place.

use std::collections::BTreeMap;
use std::ops::Range;

/// Every operation costs a logarithm plus the entries that it overlaps. Ranges are never empty.
#[derive(Debug, Default)]
pub(super) struct RangeMap<V> {
    /// Keyed by start; the value holds the end.
    entries: BTreeMap<usize, (usize, V)>,
}

impl<V: Clone + Default> RangeMap<V> {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.values().map(|(_, value)| value)
    }

    /// The values that overlap `range`, in order.
    pub(super) fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = &V> {
        let straddling = self.entries.range(..range.start).next_back();
        let straddling = straddling.filter(|(_, (end, _))| *end > range.start);
        straddling.into_iter().chain(self.entries.range(range)).map(|(_, (_, value))| value)
    }

    /// The value whose range is exactly `range`.
    pub(super) fn exact(&mut self, range: &Range<usize>) -> Option<&mut V> {
        self.entries
            .get_mut(&range.start)
            .filter(|(end, _)| *end == range.end)
            .map(|(_, value)| value)
    }

    /// Removes the values inside `range` for which `keep` is false.
    pub(super) fn retain_in(&mut self, range: Range<usize>, mut keep: impl FnMut(&V) -> bool) {
        self.split(range.start);
        self.split(range.end);
        self.entries.extract_if(range, |_, (_, value)| !keep(value)).for_each(drop);
    }

    /// Applies `change` all over `range`, starting from the default where there is no value.
    pub(super) fn update(&mut self, range: Range<usize>, mut change: impl FnMut(&mut V)) {
        self.split(range.start);
        self.split(range.end);
        let mut at = range.start;
        while at < range.end {
            let next =
                self.entries.range(at..range.end).next().map_or(range.end, |(&start, _)| start);
            let (end, value) = self.entries.entry(at).or_insert_with(|| (next, V::default()));
            change(value);
            at = *end;
        }
    }

    /// Makes `at` a boundary.
    fn split(&mut self, at: usize) {
        if let Some((_, (end, value))) = self.entries.range_mut(..at).next_back()
            && *end > at
        {
            let right = (std::mem::replace(end, at), value.clone());
            self.entries.insert(at, right);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn behaves_like_one_value_per_position() {
        const LEN: usize = 24;
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut map, mut model) = (RangeMap::<u32>::default(), [None::<u32>; LEN]);
        for _ in 0..5000 {
            let start = rng.usize(..LEN);
            let range = start..rng.usize(start + 1..=LEN);
            let first = model[range.clone()].iter().flatten().next();
            assert_eq!(map.overlapping(range.clone()).next(), first);
            if rng.bool() {
                map.update(range.clone(), |value| *value += 1);
                model[range].iter_mut().for_each(|value| *value.get_or_insert(0) += 1);
            } else {
                map.retain_in(range.clone(), |value| value % 2 == 1);
                model[range]
                    .iter_mut()
                    .for_each(|value| *value = value.filter(|value| value % 2 == 1));
            }
            for (at, value) in model.iter().enumerate() {
                assert_eq!(map.overlapping(at..at + 1).next(), value.as_ref());
            }
        }
    }
}
