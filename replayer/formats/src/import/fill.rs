//! Works out, from all ranks of an op, what no file says of it: roots, splits, tags and how its group was created.
//!
//! A replay needs these. What has to be made up is made so that the ranks agree, and so gives rise to no finding.

use commtrace_schemas::{Dtype, OpKind};
use rustc_hash::FxHashMap;

use super::world::{Sequence, Side, World};
use crate::capture::{Batch, Form, Format, State};

const SPLITS: &str = "an all_to_all's splits are made up to fit the ranks' totals";
const OUTPUTS: &str = "an all_to_all's output is taken to be as large as its input";
const UNBALANCED: &str = "in an all_to_all, the ranks send another number of elements in all than they expect";
const TOO_WIDE: &str = "an all_to_all's splits are not made up for a group of more than 16,384 ranks";
/// Making splits up takes time by the square of a group's size.
const WIDEST: u32 = 1 << 14;
const TAGS: &str = "messages that completed out of order are paired by their sizes, since the dumps have no tags";

pub fn fill(world: &mut World) {
    for sequence in world.sequences() {
        if sequence.is_of_messages {
            fill_messages(world, &sequence);
            continue;
        }
        let may_lack = |(_, form): (_, &Form)| matches!(form.kind, OpKind::Gather | OpKind::Scatter | OpKind::AllToAll);
        if !sequence.sides.iter().any(|side| world.calls(side).any(may_lack)) {
            continue;
        }
        for matched in sequence.matched_ops() {
            let (rank, index) = matched[0];
            match world.form(rank, index).kind {
                OpKind::Gather | OpKind::Scatter if world.agree(&matched) => {
                    fill_from_root(world, sequence.group, &matched)
                }
                OpKind::AllToAll if world.agree(&matched) => {
                    fill_outputs(world, &matched);
                    fill_splits(world, sequence.group, &matched);
                }
                _ => {}
            }
        }
    }
}

fn fill_messages(world: &mut World, sequence: &Sequence) {
    let (mut is_half_batched, mut is_reordered) = (false, false);
    for matched in sequence.matched_ops() {
        let [send, recv] = matched[..] else { break };
        let [send, recv] = [send, recv].map(|(rank, index)| world.call(rank, index));
        is_half_batched |= (send.batch == Batch::Alone) != (recv.batch == Batch::Alone);
        is_reordered |= send.state == State::Done && recv.state == State::Done && !world.agree(&matched);
    }
    // Only a group that was created at once lets a message in a batch meet one that is in none.
    let is_eager = is_half_batched || sequence.sides.iter().any(|side| world.ranks[&side.rank].is_eager);
    let group = &mut world.groups[sequence.group];
    group.is_eager |= is_eager && !group.runs_on_host();
    let has_tags = group.runs_on_host() && world.format == Format::FlightRecorder;
    let completed = |side: &Side| {
        let done = side.calls.iter().filter(|&&index| world.call(side.rank, index).state == State::Done);
        let mut shapes = Vec::from_iter(done.map(|&index| world.form(side.rank, index).shape()));
        shapes.sort_unstable();
        shapes
    };
    if is_reordered && has_tags && completed(&sequence.sides[0]) == completed(&sequence.sides[1]) {
        for side in &sequence.sides {
            let capture = world.capture(side.rank);
            capture.note(TAGS);
            for &index in &side.calls {
                capture.change_form(index as usize, |form| {
                    form.tag = form.in_count.max(form.out_count).unwrap_or(0) as i64
                });
            }
        }
    }
}

/// The root is the one rank that has buffers for all, and may be the only one with a dtype.
fn fill_from_root(world: &mut World, group: usize, matched: &[(u32, u32)]) {
    let forms = || matched.iter().map(|&(rank, index)| (rank, world.form(rank, index)));
    let roots = Vec::from_iter(forms().filter(|(_, form)| form.seems_root).map(|(rank, _)| rank));
    let root = roots.first().filter(|_| roots.len() == 1).and_then(|&root| world.groups[group].members.position(root));
    let dtype = forms().map(|(_, form)| form.dtype).find(|&dtype| dtype != Dtype::Unknown).unwrap_or_default();
    for &(rank, index) in matched {
        world.capture(rank).change_form(index as usize, |form| {
            form.other = form.other.or(root);
            form.dtype = if form.dtype == Dtype::Unknown { dtype } else { form.dtype };
        });
    }
}

/// Old profiles have an all-to-all's input alone.
fn fill_outputs(world: &mut World, matched: &[(u32, u32)]) {
    let mut forms = matched.iter().map(|&(rank, index)| world.form(rank, index));
    if forms.all(|form| form.in_count.is_some() && form.out_count.is_none()) {
        for &(rank, index) in matched {
            let capture = world.capture(rank);
            capture.note(OUTPUTS);
            capture.change_form(index as usize, |form| form.out_count = form.in_count);
        }
    }
}

fn fill_splits(world: &mut World, group: usize, matched: &[(u32, u32)]) {
    let members = world.groups[group].members.clone();
    let place = |rank| members.position(rank).unwrap_or(0) as usize;
    let forms = || matched.iter().map(|&(rank, index)| (place(rank), world.form(rank, index)));
    let (places, totals): (Vec<_>, Vec<_>) =
        forms().filter_map(|(at, form)| Some((at, form.in_count.zip(form.out_count)?))).unzip();
    if totals.is_empty() || forms().all(|(_, form)| form.splits.is_some()) {
        return;
    }
    let usual = totals[0].0;
    let is_even = totals.iter().all(|&it| it == (usual, usual)) && usual.is_multiple_of(members.size().into());
    let is_too_wide = members.size() > WIDEST;
    let make = || if is_too_wide { None } else { Table::new(members.size() as usize, &places, &totals) };
    let table = (!is_even).then(make);
    for &(rank, index) in matched {
        let (capture, place) = (world.capture(rank), place(rank));
        capture.note(match table {
            Some(None) if is_too_wide => TOO_WIDE,
            Some(None) => UNBALANCED,
            _ => SPLITS,
        });
        capture.change_form(index as usize, |form| {
            (form.in_count, form.out_count, form.splits) = match &table {
                None => (Some(usual), Some(usual), None),
                Some(Some(it)) => (Some(it.sent[place]), Some(it.received[place]), Some(Box::new(it.splits(place)))),
                // No splits fit, and equal ones would get some rank blamed.
                Some(None) => (form.in_count, None, None),
            };
        });
    }
}

/// What each rank sends to each, in proportion to what the one sends and the other receives in all.
struct Table {
    sent: Vec<u64>,
    received: Vec<u64>,
    total: u128,
    /// What rounding left over: from, to and how many.
    rests: Vec<(usize, usize, u64)>,
}

impl Table {
    /// `totals` are those of the ranks at `places`. `None` if those are all ranks, and they do not add up.
    fn new(size: usize, places: &[usize], totals: &[(u64, u64)]) -> Option<Self> {
        let sides = [totals.iter().map(|it| it.0).collect(), totals.iter().map(|it| it.1).collect()];
        let sums = sides.each_ref().map(|side: &Vec<u64>| side.iter().map(|&it| u128::from(it)).sum::<u128>());
        let absent = (size - places.len()) as u128;
        // A rank that is not there is taken to be an average one, which makes up the difference.
        let total = sums[0].max(sums[1]) * size as u128 / places.len() as u128;
        u64::try_from(total).ok().filter(|_| absent > 0 || sums[0] == sums[1])?;
        let [sent, received] = [0, 1].map(|side| {
            let mut all = vec![None; size];
            places.iter().zip(&sides[side]).for_each(|(&place, &count)| all[place] = Some(count));
            let (rest, mut turns) = (total - sums[side], 0..);
            let mut share = || ((rest + turns.next().unwrap_or(0)) / absent) as u64;
            Vec::from_iter(all.into_iter().map(|count| count.unwrap_or_else(&mut share)))
        });
        let mut table = Self { sent, received, total, rests: Vec::new() };
        let (mut unsent, mut from) = (table.left_over(&table.sent, &table.received), 0);
        for (to, mut wanted) in table.left_over(&table.received, &table.sent).into_iter().enumerate() {
            while wanted > 0 {
                let count = wanted.min(unsent[from]);
                table.rests.push((from, to, count));
                (wanted, unsent[from]) = (wanted - count, unsent[from] - count);
                from += usize::from(unsent[from] == 0);
            }
        }
        Some(table)
    }

    fn share(&self, ours: u64, theirs: u64) -> u64 {
        (u128::from(ours) * u128::from(theirs)).checked_div(self.total).unwrap_or(0) as u64
    }

    /// What the shares leave of each of our totals. Equal totals, as absent ranks have, are worked out once.
    fn left_over(&self, ours: &[u64], theirs: &[u64]) -> Vec<u64> {
        let (mut ranks, mut rests) = (FxHashMap::<u64, u64>::default(), FxHashMap::default());
        theirs.iter().for_each(|&total| *ranks.entry(total).or_default() += 1);
        let rest = |&own: &u64| own - ranks.iter().map(|(&total, count)| count * self.share(own, total)).sum::<u64>();
        ours.iter().map(|&own| *rests.entry(own).or_insert_with_key(rest)).collect()
    }

    /// Those of a rank's input and of its output.
    fn splits(&self, place: usize) -> [Vec<u64>; 2] {
        let mut sent = Vec::from_iter(self.received.iter().map(|&total| self.share(self.sent[place], total)));
        let mut received = Vec::from_iter(self.sent.iter().map(|&total| self.share(self.received[place], total)));
        for &(from, to, count) in &self.rests {
            sent[to] += if from == place { count } else { 0 };
            received[from] += if to == place { count } else { 0 };
        }
        [sent, received]
    }
}
