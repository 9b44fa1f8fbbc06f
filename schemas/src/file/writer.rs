//! Writes a trace file front to back, so that a pipe will do.

use std::io::{self, Write};

use super::IndexRow;
use super::frame::{CHUNK, FOOTER, Frame, INDEX, SIGNATURE};
use crate::stream::Encoder;
use crate::{Entry, FORMAT_VERSION, Rank};

/// A chunk is closed once it has this many bytes. It is what one flipped bit can cost.
const CHUNK_BYTES: usize = 64 << 10;

pub(crate) struct FileWriter<W> {
    out: W,
    offset: u64,
    index: Vec<IndexRow>,
}

impl<W: Write> FileWriter<W> {
    pub fn new(out: W) -> io::Result<Self> {
        let mut writer = Self { out, offset: 0, index: Vec::new() };
        writer.put(SIGNATURE)?;
        writer.put(&rmp_serde::to_vec(&FORMAT_VERSION).map_err(io::Error::other)?)?;
        Ok(writer)
    }

    /// Writes all the records of one rank, or of the world.
    pub fn write_records(&mut self, rank: Option<Rank>, entries: &[Entry]) -> io::Result<()> {
        let (mut entries, mut ordinal) = (entries.iter().peekable(), 0);
        while entries.peek().is_some() {
            let (mut encoder, mut elements, mut count, mut lasting) = (Encoder::default(), Vec::new(), 0, false);
            while let Some(entry) = entries.next_if(|_| elements.len() < CHUNK_BYTES) {
                encoder.encode(entry.t_ns, &entry.record, &mut elements);
                lasting |= entry.record.is_lasting();
                count += 1;
            }
            self.index.push(IndexRow { rank, ordinal, offset: self.offset, lasting });
            self.put(&Frame { rank, ordinal, elements: &elements }.to_bytes(CHUNK, count))?;
            ordinal += 1;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        let (index_offset, mut rows) = (self.offset, Vec::new());
        for row in &self.index {
            rmp_serde::encode::write(&mut rows, row).map_err(io::Error::other)?;
        }
        self.put(&Frame { rank: None, ordinal: 0, elements: &rows }.to_bytes(INDEX, self.index.len() as u32))?;
        self.put(FOOTER)?;
        self.put(&index_offset.to_be_bytes())?;
        self.out.flush()
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.offset += bytes.len() as u64;
        self.out.write_all(bytes)
    }
}
