//! A trace's timeline, for Perfetto: a process for each rank, and in it a track for each stream and group.
//!
//! Perfetto nests the slices of a track, so ops that overlap get tracks of their own.

mod proto;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use commtrace_analysis::fold_ranks;
use commtrace_analysis::time::timeline::{Arrival, Bar, Look, Timeline, Track as TimelineTrack, What};
use commtrace_analysis::time::{Measures, Times};
use commtrace_model::{History, Job, Options, Plan};
use commtrace_schemas::{OpKey, PgId};
use prost::Message;
use proto::{Annotation, Event, Interned, Packet, Process, Text, Track};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

/// Ranks with about so many calls together are encoded on all cores, while the last ones are written.
const BATCH_CALLS: usize = 1 << 16;
/// A rank's events are encoded in parts of so many, each with texts of its own.
const PART_EVENTS: usize = 1 << 14;
/// The names of a slice's arguments: first the texts, and then the numbers.
const FIELDS: [&str; 9] =
    ["key", "site", "partners", "state", "bytes", "waiting_ns", "transfer_ns", "last_rank", "stalled_ns"];

/// Says whether the trace had times; if not, ops stand in their order.
pub fn write(job: &Job, out: &mut dyn Write) -> io::Result<bool> {
    let (plan, measures) = (Plan::of_matched_ops(job, &Options::default()), Measures::new(job));
    let times = Times::new(&measures, &plan);
    let members = job.groups.iter().map(|(&pg_id, group)| (pg_id, fold_ranks(&group.ranks))).collect();
    let source = Source { job, plan: &plan, timeline: Timeline::new(&times), members };
    let most_calls = job.ranks.iter().map(|history| history.calls.len()).max().unwrap_or(0);
    let mut encoded = Vec::new();
    let mut write = |parts: Vec<[Vec<u8>; 2]>| parts.into_iter().flatten().try_for_each(|bytes| out.write_all(&bytes));
    for ranks in job.ranks.chunks(BATCH_CALLS.div_ceil(most_calls.max(64))) {
        let ranks = Vec::from_par_iter(ranks.par_iter().map(|history| Slices::new(&source, history)));
        let parts = Vec::from_iter(ranks.iter().flat_map(Slices::parts));
        for parts in parts.chunks(ranks.len().max(4 * rayon::current_num_threads())) {
            let earlier = std::mem::take(&mut encoded);
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| encoded.par_extend(parts.par_iter().map(|&(slices, part)| slices.encode(part))));
                write(earlier)
            })?;
        }
    }
    write(encoded)?;
    Ok(source.timeline.is_timed())
}

struct Source<'a> {
    job: &'a Job,
    plan: &'a Plan,
    timeline: Timeline<'a>,
    members: BTreeMap<PgId, String>,
}

/// One rank's bars as events.
struct Slices<'a> {
    source: &'a Source<'a>,
    history: &'a History,
    bars: Vec<Bar>,
    /// In the order of their times, each with its bar's place and whether it ends that.
    events: Vec<(u64, u32, bool)>,
    uuids: BTreeMap<(TimelineTrack, u32), u64>,
}

/// What bars that look alike have in common. Its texts are numbers.
#[derive(Clone, Copy)]
struct Form {
    name: u64,
    site: Option<u64>,
    partners: Option<u64>,
    bytes: Option<u64>,
}

/// The texts that a part's packets name by number.
#[derive(Default)]
struct Texts {
    interned: Interned,
    forms: FxHashMap<Look, Form>,
    keys: FxHashMap<OpKey, u64>,
}

fn intern(texts: &mut Vec<Text>, text: String) -> u64 {
    texts.push(Text { iid: texts.len() as u64 + 1, text });
    texts.len() as u64
}

impl<'a> Slices<'a> {
    fn new(source: &'a Source<'a>, history: &'a History) -> Self {
        let (bars, mut rows, mut events) = (source.timeline.bars(history.rank), BTreeSet::new(), Vec::new());
        for (place, bar) in (0..).zip(&bars) {
            rows.insert((bar.track, bar.row));
            events.push((bar.start_ns, place, false));
            events.extend((bar.end_ns > bar.start_ns).then_some((bar.end_ns, place, true)));
        }
        events.par_sort_by_key(|&(at_ns, ..)| at_ns);
        let uuids = rows.into_iter().zip((u64::from(history.rank.0 + 1) << 32) + 1..).collect();
        Self { source, history, bars, events, uuids }
    }

    fn parts(&self) -> impl Iterator<Item = (&Self, usize)> {
        (0..self.events.len().div_ceil(PART_EVENTS).max(1)).map(move |part| (self, part))
    }

    /// Perfetto keeps 0 for its own use, as a process, a sequence and a track.
    fn packet(&self, sequence_flags: u32) -> Packet {
        Packet { trusted_packet_sequence_id: self.history.rank.0 + 1, sequence_flags, ..Packet::default() }
    }

    /// What its events refer to, and those.
    fn encode(&self, part: usize) -> [Vec<u8>; 2] {
        let (mut texts, mut arrivals, mut events) = (Texts::default(), Vec::new(), Vec::new());
        let mut one = proto::Trace { packet: vec![self.packet(proto::NEEDS_STATE)] };
        for &(at_ns, place, is_end) in self.events.iter().skip(part * PART_EVENTS).take(PART_EVENTS) {
            let (bar, packet) = (&self.bars[place as usize], &mut one.packet[0]);
            let event = packet.track_event.get_or_insert_default();
            event.clear();
            (packet.timestamp, event.track_uuid) = (Some(at_ns), self.uuids[&(bar.track, bar.row)]);
            if is_end {
                event.r#type = proto::SLICE_END;
            } else {
                arrivals.clear();
                arrivals.extend(self.source.timeline.arrivals_at(self.history.rank, bar.what));
                self.begin(bar, &arrivals, &mut texts, event);
            }
            one.encode_raw(&mut events);
        }
        FIELDS.into_iter().for_each(|name| _ = intern(&mut texts.interned.debug_annotation_names, name.to_owned()));
        let mut packet = vec![Packet { interned_data: Some(texts.interned), ..self.packet(proto::STATE_CLEARED) }];
        let tracks = (part == 0).then(|| self.tracks()).into_iter().flatten();
        packet.extend(tracks.map(|track| Packet { track_descriptor: Some(track), ..self.packet(0) }));
        [proto::Trace { packet }.encode_to_vec(), events]
    }

    fn tracks(&self) -> impl Iterator<Item = Track> {
        let (History { rank, .. }, host) = (self.history, self.history.process.host.as_ref());
        let (root, host) = (u64::from(rank.0 + 1) << 32, host.map_or_else(String::new, |host| format!(" on {host}")));
        let process = Process { pid: rank.0 as i32 + 1, process_name: format!("rank {rank}{host}") };
        let tracks = self.uuids.iter().map(move |(&(track, row), &uuid)| {
            let name = if row == 0 { track.name() } else { format!("{} ({})", track.name(), row + 1) };
            Track { uuid, name: Some(name), parent_uuid: Some(root), process: None }
        });
        [Track { uuid: root, process: Some(process), ..Track::default() }].into_iter().chain(tracks)
    }

    fn begin(&self, bar: &Bar, arrivals: &[Arrival], Texts { interned, forms, keys }: &mut Texts, event: &mut Event) {
        let (Source { plan, timeline, .. }, history) = (self.source, self.history);
        let form = *forms.entry(timeline.look(history, bar.what)).or_insert_with(|| self.form(bar.what, interned));
        let values = &mut interned.debug_annotation_string_values;
        let key = bar.what.key(history).map(|key| *keys.entry(key).or_insert_with(|| intern(values, key.to_string())));
        let texts = [key, form.site, form.partners, bar.is_open.then(|| intern(values, "never completed".to_owned()))];
        let timing = Arrival::longest(arrivals);
        let numbers = [
            form.bytes,
            timing.map(|timing| timing.waiting_ns),
            timing.and_then(|timing| timing.transfer_ns),
            timing.map(|timing| timing.last_rank.0.into()),
            bar.wait.and_then(|(_, stalled_ns)| stalled_ns),
        ];
        let values = texts.map(|text| (text, None)).into_iter().chain(numbers.map(|number| (None, number)));
        for (name_iid, (string_value_iid, uint_value)) in (1..).zip(values).filter(|(_, it)| *it != (None, None)) {
            event.debug_annotations.push(Annotation { name_iid, uint_value, string_value_iid });
        }
        let messages = arrivals.iter().filter(|arrival| plan.matched(arrival.matched).message.is_some());
        event.flow_ids.extend(messages.map(|arrival| u64::from(arrival.matched.0) + 1));
        event.r#type = if bar.end_ns > bar.start_ns { proto::SLICE_BEGIN } else { proto::INSTANT };
        event.name_iid = Some(form.name);
    }

    fn form(&self, what: What, interned: &mut Interned) -> Form {
        let (Source { job, timeline, members, .. }, history) = (self.source, self.history);
        let group = what.key(history).filter(|_| matches!(what, What::Op(_))).and_then(|key| members.get(&key.pg_id));
        let mut value = |text| intern(&mut interned.debug_annotation_string_values, text);
        let site = job.site(history.rank, what.stack(history)).map(|site| value(site.to_string()));
        let partners = timeline.peers(history.rank, what).or_else(|| group.cloned()).map(value);
        Form { name: intern(&mut interned.event_names, what.name(history)), site, partners, bytes: what.bytes(history) }
    }
}
