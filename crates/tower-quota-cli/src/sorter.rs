//! Sorting more records than fit in memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use serde::Serialize;

use crate::Error;

/// Records are sorted and written out once they take this many bytes.
const RUN_BYTES: usize = 16 << 20;
const BUFFER: usize = 1 << 16;

/// What records are sorted by.
pub(crate) trait SortKey: Ord + Clone {
    /// What it takes on the heap.
    fn heap_bytes(&self) -> usize;
    fn write(&self, out: &mut impl Write) -> io::Result<()>;
    fn read(input: &mut impl Read) -> io::Result<Self>;
}

impl SortKey for u64 {
    fn heap_bytes(&self) -> usize {
        0
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&self.to_le_bytes())
    }

    fn read(input: &mut impl Read) -> io::Result<Self> {
        let mut bytes = [0; 8];
        input.read_exact(&mut bytes).map(|()| Self::from_le_bytes(bytes))
    }
}

impl SortKey for Vec<u8> {
    fn heap_bytes(&self) -> usize {
        self.capacity()
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        write_bytes(out, self)
    }

    fn read(input: &mut impl Read) -> io::Result<Self> {
        let mut bytes = Vec::new();
        read_bytes(input, &mut bytes).map(|()| bytes)
    }
}

fn write_bytes(out: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    out.write_all(&(bytes.len() as u32).to_le_bytes())?;
    out.write_all(bytes)
}

fn read_bytes(input: &mut impl Read, bytes: &mut Vec<u8>) -> io::Result<()> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    bytes.resize(u32::from_le_bytes(length) as usize, 0);
    input.read_exact(bytes)
}

/// Sorts by key, and keeps records with equal keys in the order in which they came.
#[derive(Default)]
pub(crate) struct Sorter<K = u64> {
    /// The run that is in memory: each record's key, and where it is in `bytes`.
    index: Vec<(K, Range<u32>)>,
    key_bytes: usize,
    bytes: Vec<u8>,
    /// It has no name, so nobody else can open it, and it is gone however the process ends.
    file: Option<File>,
    /// Where each earlier run starts in the file, and how many records it has.
    runs: Vec<(u64, usize)>,
}

impl<K: SortKey> Sorter<K> {
    pub(crate) fn push(&mut self, key: K, record: &impl Serialize) -> Result<(), Error> {
        let start = self.bytes.len();
        self.bytes = postcard::to_extend(record, std::mem::take(&mut self.bytes))?;
        self.end_record(key, start)
    }

    pub(crate) fn push_encoded(&mut self, key: K, record: &[u8]) -> Result<(), Error> {
        self.bytes.extend_from_slice(record);
        self.end_record(key, self.bytes.len() - record.len())
    }

    fn end_record(&mut self, key: K, start: usize) -> Result<(), Error> {
        self.key_bytes += key.heap_bytes();
        self.index.push((key, start as u32..self.bytes.len() as u32));
        if self.bytes.len() + self.key_bytes + size_of_val(&*self.index) >= RUN_BYTES {
            self.write_run().map_err(|error| {
                let folder = std::env::temp_dir();
                format!("so many lines are sorted in a file in {}, which failed: {error}; set TMPDIR to another folder", folder.display())
            })?;
        }
        Ok(())
    }

    fn write_run(&mut self) -> io::Result<()> {
        let mut file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
        self.runs.push((file.seek(SeekFrom::End(0))?, self.index.len()));
        self.index.sort_by(|one, other| one.0.cmp(&other.0));
        let mut out = BufWriter::with_capacity(BUFFER, file);
        for (key, place) in self.index.drain(..) {
            key.write(&mut out)?;
            write_bytes(&mut out, &self.bytes[place.start as usize..place.end as usize])?;
        }
        self.bytes.clear();
        self.key_bytes = 0;
        self.file = Some(out.into_inner()?);
        Ok(())
    }

    /// Visits each record in order, as bytes for `postcard::from_bytes`. It can be called again.
    pub(crate) fn for_each(
        &mut self,
        visit: impl FnMut(K, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.for_each_until(|| false, visit)
    }

    pub(crate) fn for_each_until(
        &mut self,
        is_done: impl Fn() -> bool,
        mut visit: impl FnMut(K, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.index.sort_by(|one, other| one.0.cmp(&other.0));
        let open = |file, &(position, left)| Run {
            input: BufReader::with_capacity(BUFFER, Cursor { file, position }),
            left,
            record: Vec::new(),
        };
        let mut runs: Vec<_> = self
            .file
            .iter()
            .flat_map(|file| self.runs.iter().map(move |run| open(file, run)))
            .collect();
        let mut in_memory = self.index.iter().peekable();

        // The run in memory is the newest, so it has the last number.
        let mut heads = BinaryHeap::from_iter(
            in_memory.peek().map(|(key, _)| Reverse((key.clone(), runs.len()))),
        );
        for (number, run) in runs.iter_mut().enumerate() {
            heads.extend(run.advance()?.map(|key| Reverse((key, number))));
        }
        while let Some(mut head) = heads.peek_mut().filter(|_| !is_done()) {
            let Reverse((key, number)) = head.clone();
            let next = if let Some(run) = runs.get_mut(number) {
                visit(key, &run.record)?;
                run.advance()?
            } else {
                if let Some((_, place)) = in_memory.next() {
                    visit(key, &self.bytes[place.start as usize..place.end as usize])?;
                }
                in_memory.peek().map(|(key, _)| key.clone())
            };
            match next {
                Some(key) => *head = Reverse((key, number)),
                None => drop(PeekMut::pop(head)),
            }
        }
        Ok(())
    }
}

struct Run<'a> {
    input: BufReader<Cursor<'a>>,
    left: usize,
    record: Vec<u8>,
}

impl Run<'_> {
    /// Reads the next record, and returns its key.
    fn advance<K: SortKey>(&mut self) -> io::Result<Option<K>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        let key = K::read(&mut self.input)?;
        read_bytes(&mut self.input, &mut self.record)?;
        self.left = left;
        Ok(Some(key))
    }
}

/// One of several readers of one file.
struct Cursor<'a> {
    file: &'a File,
    position: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.seek(SeekFrom::Start(self.position))?;
        self.file.read(buffer).inspect(|&length| self.position += length as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_from_several_runs_come_out_as_from_a_stable_sort() {
        let (mut sorter, mut random, mut expected) =
            (Sorter::<u64>::default(), fastrand::Rng::with_seed(1), Vec::new());
        for number in 0..5000u32 {
            let key = random.u64(..300);
            sorter.push(key, &(number, "x".repeat(random.usize(..20_000)))).unwrap();
            expected.push((key, number));
        }
        expected.sort_unstable();
        assert!(sorter.runs.len() >= 2 && !sorter.index.is_empty());
        for _ in 0..2 {
            let mut got = Vec::new();
            sorter
                .for_each(|key, bytes| {
                    got.push((key, postcard::from_bytes::<(u32, &str)>(bytes)?.0));
                    Ok(())
                })
                .unwrap();
            assert_eq!(got, expected);
        }
    }
}
