//! What `--verify` writes before each launch, and what it must find afterwards.
//!
//! A backend that checks on its device reads one number at the end of a round. Each byte of output has a label: its
//! offset into all the rank's outputs, laid end to end in the order of launch. The device keeps the least label of any
//! wrong element.

use std::sync::Arc;

use commtrace_model::LaunchId;

use super::{PERIOD, Patterns, Place, Pool, Span, Wire};
use crate::WrongData;
use crate::script::{Item, Script};
use crate::soak::RoundInputs;

pub(crate) struct Checks<'a> {
    script: &'a Script,
    pub inputs: RoundInputs,
    /// Their layout is the same for every round.
    pub patterns: Arc<Patterns>,
    /// Those of the run's seed, from which a soak makes each round's.
    base: Arc<Patterns>,
    /// For each launch, the label at which its outputs begin.
    starts: Vec<u64>,
    /// The one element that a test writes over a launch's first output. Its offset is from that output.
    flip: Option<(LaunchId, Span)>,
}

impl<'a> Checks<'a> {
    pub fn new(script: &'a Script, inputs: RoundInputs) -> Self {
        Self::on(Arc::new(Patterns::new(inputs.seed, script)), script, inputs)
    }

    /// Those of another round of the same soak.
    pub fn next(&self, inputs: RoundInputs) -> Self {
        Self::on(Arc::clone(&self.base), self.script, inputs)
    }

    fn on(base: Arc<Patterns>, script: &'a Script, inputs: RoundInputs) -> Self {
        let patterns = inputs.round_seed.map_or_else(|| Arc::clone(&base), |seed| Arc::new(base.for_round(seed)));
        let launches = (0..script.launches.len()).map(LaunchId::new);
        let sizes = launches.map(|launch| inputs.items(script, launch).map(Item::out_bytes).sum::<u64>());
        let starts = sizes.scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect();
        let mut this = Self { script, patterns, base, inputs, starts, flip: None };
        if this.inputs.may_flip {
            let target = this.inputs.flip.and_then(|(launch, element)| Some((launch, this.element(launch, element)?)));
            let table = Arc::make_mut(&mut this.patterns).add_flipped(target.map(|(_, span)| span));
            this.flip = target.map(|(launch, span)| (launch, Span { table, ..span }));
        }
        this
    }

    /// Gives `fill` what to write before an op.
    pub fn fills(&self, item: &Item, place: Place, round: u32, fill: impl FnMut(Span)) {
        self.patterns.fills(item, place, self.turn(round), fill);
    }

    /// Gives `check` what must be there after an op.
    pub fn checks(&self, item: &Item, place: Place, round: u32, check: impl FnMut(Span)) {
        self.patterns.checks(item, place, self.turn(round), check);
    }

    /// What a test has written between a launch and its check.
    pub fn damage(&self, launch: LaunchId, pool: &Pool) -> Option<Span> {
        let (_, span) = self.flip.filter(|&(damaged, _)| damaged == launch)?;
        Some(Span { offset: pool.places(launch)[0].output + span.offset, ..span })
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
        for (item, &place) in self.inputs.items(self.script, launch).zip(pool.places(launch)) {
            self.fills(item, place, round, |span| result = result.clone().and_then(|()| fill(span)));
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
        for (item, &place) in self.inputs.items(self.script, launch).zip(pool.places(launch)) {
            self.checks(item, place, round, |span| {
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
        for item in self.inputs.items(self.script, launch) {
            match offset.checked_sub(item.out_bytes()) {
                Some(rest) => offset = rest,
                None => return Ok(WrongData::at(self.script, launch, round, item, offset)),
            }
        }
        Err("the device's verdict on the data was overwritten".to_owned())
    }

    /// How many rounds before this one had the same tables.
    fn turn(&self, round: u32) -> u32 {
        if self.inputs.round_seed.is_some() { 0 } else { round }
    }

    /// What must be in one element of a launch's first output, if it has that many.
    fn element(&self, launch: LaunchId, element: u64) -> Option<Span> {
        self.script.launches.get(launch.index())?;
        let (item, mut found) = (self.inputs.items(self.script, launch).next()?, None);
        let size = Wire::of(&item.transfer).element.size();
        let offset = element * item.transfer.element_bytes();
        self.checks(item, Place { input: 0, output: 0 }, 0, |span| {
            if (span.offset..span.offset + span.count * size).contains(&offset) {
                let phase = (span.phase + (offset - span.offset) / size) % PERIOD;
                found = Some(Span { offset, count: 1, phase, ..span });
            }
        });
        found
    }
}
