//! `gc_pauses`, `input_wait` and compilations: the recorder has timed them, and they are taken out.

use commtrace_model::History;
use commtrace_schemas::{HostSpanKind, Rank};
use rustc_hash::FxHashMap;

use super::edit::Edit;
use super::gaps::Gaps;
use super::{Kind, Study, lines};
use crate::count;
use crate::findings::words::duration;

pub(super) fn edits(study: &Study<'_>, gaps: &mut Gaps) -> Vec<Edit> {
    // A collection can fall within the others.
    let kinds = [
        (HostSpanKind::Gc, Kind::GcPauses),
        (HostSpanKind::Input, Kind::InputWait),
        (HostSpanKind::Compile, Kind::Pauses),
    ];
    kinds.into_iter().filter_map(|(of, kind)| edit(study, gaps, of, kind)).collect()
}

fn edit(study: &Study<'_>, gaps: &mut Gaps, of: HostSpanKind, kind: Kind) -> Option<Edit> {
    let (mut edit, mut spans, mut longest_ns) = (Edit::new(kind), 0, 0);
    let mut by_place = FxHashMap::<(Rank, u32), f64>::default();
    for history in &study.job.ranks {
        let (rank, recorded) = (history.rank, &study.table.recorded[history.rank.index()]);
        for span in history
            .host_spans
            .rows
            .iter()
            .filter(|it| it.kind == of && (of == HostSpanKind::Gc || it.thread == worker(history)))
        {
            let (end_ns, mut cut_ns) = (span.start_ns.saturating_add(span.duration_ns), 0);
            for (gap, row) in study.table.on_host_from(rank, span.start_ns) {
                let (start_ns, ns) = (row.end_ns.saturating_sub(recorded[gap]), gaps[rank.index()][gap]);
                let within_ns = end_ns.min(row.end_ns).saturating_sub(start_ns.max(span.start_ns)).min(ns);
                edit.set(gaps, rank, gap, ns - within_ns);
                cut_ns += within_ns;
                if row.end_ns >= end_ns {
                    break;
                }
            }
            (spans, longest_ns) = (spans + usize::from(cut_ns > 0), longest_ns.max(cut_ns));
            *by_place.entry((rank, span.place)).or_default() += cut_ns as f64;
        }
    }
    let (mean, longest) = (duration((edit.cut_ns() / spans as f64) as u64), duration(longest_ns));
    edit.message = match of {
        HostSpanKind::Gc => {
            format!("{} took {mean} on average, and up to {longest}.", count(spans, "garbage collection"))
        }
        HostSpanKind::Input => {
            format!("{} for a DataLoader took {mean} on average, and up to {longest}.", count(spans, "wait"))
        }
        _ => format!("{} took {mean} on average, and up to {longest}.", count(spans, "compilation")),
    };
    edit.site = lines::heaviest(study.job, by_place);
    edit.refill_streams(study, gaps);
    edit.placed(study)
}

fn worker(history: &History) -> commtrace_schemas::ThreadId {
    history.head_of(history.steps.last().map_or_else(Default::default, |mark| mark.lane))
}
