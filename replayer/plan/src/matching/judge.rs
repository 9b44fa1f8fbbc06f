//! Whether the ranks of each meeting agree. Meetings of the same ops are judged once.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::meetings::{Meetings, Sequence, Verdict};
use crate::selection::mix;
use crate::{Job, Meeting, Options, Seat, Skip, Transfer};

/// If one of a meeting's ops cannot be replayed, none is: the rest would only hang. Returns those ops.
pub(super) fn judge(job: &Job, options: &Options, meetings: &mut Meetings) -> Vec<Skip> {
    let view = |seat: Seat| {
        let transfer = seat.transfer(job)?;
        options.refuses.and_then(|refuses| refuses(&transfer)).map_or(Ok(transfer), Err)
    };
    let views = |meeting: Meeting<'_>| meeting.seats().map(view).collect::<Result<Vec<_>, String>>();
    let of_sequence = |sequence: &Sequence| {
        let (mut distinct, mut known) = (Vec::new(), FxHashMap::default());
        let chosen = meetings.of(sequence).zip(identities(sequence)).filter(|(meeting, _)| meeting.is_chosen);
        let places = Vec::from_iter(chosen.map(|(meeting, identity)| {
            let place = *known.entry(identity).or_insert(distinct.len());
            distinct.extend((place == distinct.len()).then_some(meeting));
            (meeting.id, place as u32)
        }));
        let verdict = |meeting| match views(meeting) {
            Ok(views) => Transfer::difference_among(&views).map_or(Verdict::Agreed, Verdict::Differs),
            Err(_) => Verdict::Skipped,
        };
        let verdicts: Vec<_> = distinct.into_par_iter().map(verdict).collect();
        let odd = places.into_iter().map(|(id, place)| (id, verdicts[place as usize]));
        Vec::from_iter(odd.filter(|(_, verdict)| !matches!(verdict, Verdict::Agreed)))
    };
    let odd: Vec<_> = meetings.sequences.par_iter().flat_map_iter(of_sequence).collect();
    odd.into_iter().for_each(|(id, verdict)| meetings.rows[id.index()].verdict = verdict);
    let skips = meetings.par_iter().filter(|meeting| meeting.skipped && meeting.is_chosen).flat_map_iter(|meeting| {
        let reason = views(meeting).err().unwrap_or_default();
        meeting.seats().map(move |seat| {
            let reason = view(seat).err().unwrap_or_else(|| format!("a partner cannot be replayed: {reason}"));
            Skip { seat, reason, repeats: meeting.repeats }
        })
    });
    skips.collect()
}

/// For each meeting, a hash of its ranks' ops.
fn identities(sequence: &Sequence) -> Vec<u64> {
    let mut hashes = vec![0u64; sequence.ids.len()];
    for member in &sequence.members {
        for (hash, &(_, op)) in hashes.iter_mut().zip(&member.ops) {
            *hash = hash.wrapping_add(mix([member.position.into(), op.0.into()]));
        }
    }
    hashes
}
