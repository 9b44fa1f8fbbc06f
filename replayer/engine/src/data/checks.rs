//! `--verify` for a backend that checks on its device, and reads one number afterwards.
//!
//! Each byte of output has a label: its offset into all the rank's outputs, laid end to end in the order of launch. The
//! device keeps the least label of any wrong element.

use commtrace_plan::LaunchId;

use super::{Patterns, Pool, Span};
use crate::WrongData;
use crate::script::Script;

pub(crate) struct Checks<'a> {
    script: &'a Script,
    pub patterns: Patterns,
    /// For each launch, the label at which its outputs begin.
    starts: Vec<u64>,
}

impl<'a> Checks<'a> {
    pub fn new(script: &'a Script, seed: u64) -> Self {
        let sizes = script.launches.iter().map(|batch| batch.items.iter().map(|item| item.out_bytes()).sum::<u64>());
        let starts = sizes.scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect();
        Self { script, patterns: Patterns::new(seed, script), starts }
    }

    /// Gives `fill` what to write before a launch.
    pub fn before(
        &self,
        launch: LaunchId,
        round: u32,
        pool: &Pool,
        fill: impl Fn(Span) -> Result<(), String>,
    ) -> Result<(), String> {
        let mut result = Ok(());
        for (item, &place) in self.script.batch(launch).items.iter().zip(pool.places(launch)) {
            self.patterns.fills(item, place, round, |span| result = result.clone().and_then(|()| fill(span)));
        }
        result
    }

    /// Gives `check` what must be there after a launch, and the label of its first byte.
    pub fn after(
        &self,
        launch: LaunchId,
        round: u32,
        pool: &Pool,
        check: impl Fn(Span, u64) -> Result<(), String>,
    ) -> Result<(), String> {
        let (mut result, mut start) = (Ok(()), self.starts[launch.index()]);
        for (item, &place) in self.script.batch(launch).items.iter().zip(pool.places(launch)) {
            self.patterns.checks(item, place, round, |span| {
                result = result.clone().and_then(|()| check(span, start + span.offset - place.output));
            });
            start += item.out_bytes();
        }
        result
    }

    /// The element that has a label.
    pub fn wrong(&self, label: u64, round: u32) -> Result<WrongData, String> {
        let launch = LaunchId::new(self.starts.partition_point(|&start| start <= label) - 1);
        let mut offset = label - self.starts[launch.index()];
        for item in &self.script.batch(launch).items {
            match offset.checked_sub(item.out_bytes()) {
                Some(rest) => offset = rest,
                None => return Ok(WrongData::at(self.script, launch, round, item, offset)),
            }
        }
        Err("the device's verdict on the data was overwritten".to_owned())
    }
}
