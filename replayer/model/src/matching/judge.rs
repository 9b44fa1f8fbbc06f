//! Whether the ranks of each matched op agree. Those of the same templates are judged once.

use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::matched_ops::{MatchedOps, Sequence, Verdict};
use crate::selection::mix;
use crate::{Job, MatchedOp, Options, Participant, Skip, Transfer};

/// If one rank's part of a matched op cannot be replayed, none is: the rest would only hang. Returns those ops.
pub(super) fn judge(job: &Job, options: &Options, matched_ops: &mut MatchedOps) -> Vec<Skip> {
    let view = |participant: Participant| {
        let transfer = participant.transfer(job)?;
        options.refuses.and_then(|refuses| refuses(&transfer)).map_or(Ok(transfer), Err)
    };
    let views = |matched: MatchedOp<'_>| matched.participants().map(view).collect::<Result<Vec<_>, String>>();
    let of_sequence = |sequence: &Sequence| {
        let (mut distinct, mut known) = (Vec::new(), FxHashMap::default());
        let chosen = matched_ops.of(sequence).zip(identities(sequence)).filter(|(matched, _)| matched.is_chosen);
        let places = Vec::from_iter(chosen.map(|(matched, identity)| {
            let place = *known.entry(identity).or_insert(distinct.len());
            distinct.extend((place == distinct.len()).then_some(matched));
            (matched.id, place as u32)
        }));
        let verdict = |matched| match views(matched) {
            Ok(views) => Transfer::difference_among(&views).map_or(Verdict::Agreed, Verdict::Differs),
            Err(_) => Verdict::Skipped,
        };
        let verdicts: Vec<_> = distinct.into_par_iter().map(verdict).collect();
        let odd = places.into_iter().map(|(id, place)| (id, verdicts[place as usize]));
        Vec::from_iter(odd.filter(|(_, verdict)| !matches!(verdict, Verdict::Agreed)))
    };
    let odd: Vec<_> = matched_ops.sequences.par_iter().flat_map_iter(of_sequence).collect();
    odd.into_iter().for_each(|(id, verdict)| matched_ops.rows[id.index()].verdict = verdict);
    let skips =
        matched_ops.par_iter().filter(|matched| matched.skipped && matched.is_chosen).flat_map_iter(|matched| {
            let reason = views(matched).err().unwrap_or_default();
            matched.participants().map(move |participant| {
                let reason =
                    view(participant).err().unwrap_or_else(|| format!("a partner cannot be replayed: {reason}"));
                Skip { participant, reason, repeats: matched.repeats }
            })
        });
    skips.collect()
}

/// For each matched op, a hash of its ranks' ops.
fn identities(sequence: &Sequence) -> Vec<u64> {
    let mut hashes = vec![0u64; sequence.ids.len()];
    for member in &sequence.members {
        for (hash, &(_, op)) in hashes.iter_mut().zip(&member.ops) {
            *hash = hash.wrapping_add(mix([member.position.into(), op.0.into()]));
        }
    }
    hashes
}
