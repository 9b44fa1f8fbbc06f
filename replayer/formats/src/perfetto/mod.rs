//! A trace's timeline, for Perfetto: a process for each rank, and in it a track for each stream and group.
//!
//! Perfetto nests the slices of a track, so ops that overlap get tracks of their own.

mod proto;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Write};

use commtrace_analysis::fold_ranks;
use commtrace_analysis::time::Times;
use commtrace_analysis::time::timeline::{Bar, Timeline, What};
use commtrace_model::{History, Job, Options, Plan};
use commtrace_schemas::{PgId, Site};
use prost::Message;
use proto::{Annotation, Event, Interned, Packet, Process, Text, Track};

/// Writes all ranks, one at a time. Says whether the trace had times; if not, ops stand in their order.
pub fn write(job: &Job, out: &mut dyn Write) -> io::Result<bool> {
    let plan = Plan::of_matched_ops(job, &Options::default());
    let times = Times::new(job, &plan);
    let members = job.groups.iter().map(|(&pg_id, group)| (pg_id, fold_ranks(&group.ranks))).collect();
    let source = Source { job, plan: &plan, timeline: Timeline::new(&times), members };
    for history in &job.ranks {
        out.write_all(&proto::Trace { packet: source.packets(history) }.encode_to_vec())?;
    }
    Ok(source.timeline.is_timed())
}

struct Source<'a> {
    job: &'a Job,
    plan: &'a Plan,
    timeline: Timeline<'a>,
    members: BTreeMap<PgId, String>,
}

enum Value {
    Number(u64),
    Text(String),
}

/// Texts that a rank's packets name by number.
#[derive(Default)]
struct Texts(HashMap<String, u64>);

impl Texts {
    fn id(&mut self, text: &str) -> u64 {
        let next = self.0.len() as u64 + 1;
        self.0.get(text).copied().unwrap_or_else(|| *self.0.entry(text.to_owned()).or_insert(next))
    }

    fn list(self) -> Vec<Text> {
        let mut texts = Vec::from_iter(self.0.into_iter().map(|(text, iid)| Text { iid, text }));
        texts.sort_unstable_by_key(|text| text.iid);
        texts
    }
}

impl Source<'_> {
    fn packets(&self, history: &History) -> Vec<Packet> {
        // Perfetto keeps 0 for its own use, as a process, a sequence and a track.
        let (number, bars) = (history.rank.0 + 1, self.timeline.bars(history.rank));
        let packet =
            |sequence_flags| Packet { trusted_packet_sequence_id: number, sequence_flags, ..Packet::default() };
        let root = u64::from(number) << 32;
        let rows = BTreeSet::from_iter(bars.iter().map(|bar| (bar.track, bar.row)));
        let uuids = BTreeMap::from_iter(rows.into_iter().zip(root + 1..));

        let (mut names, mut fields, mut values) = <(Texts, Texts, Texts)>::default();
        let mut events = Vec::new();
        for bar in &bars {
            let annotate = |(field, value): (&str, Value)| {
                let (uint_value, string_value_iid) = match value {
                    Value::Number(number) => (Some(number), None),
                    Value::Text(text) => (None, Some(values.id(&text))),
                };
                Annotation { name_iid: fields.id(field), uint_value, string_value_iid }
            };
            let matched_ops = self.timeline.arrivals_at(history.rank, bar.what).map(|arrival| arrival.matched);
            let messages = matched_ops.filter(|&id| self.plan.matched(id).message.is_some());
            let (track_uuid, lasts) = (uuids[&(bar.track, bar.row)], bar.end_ns > bar.start_ns);
            let begin = Event {
                debug_annotations: self.facts(history, bar).map(annotate).collect(),
                r#type: if lasts { proto::SLICE_BEGIN } else { proto::INSTANT },
                name_iid: Some(names.id(&bar.what.name(history))),
                track_uuid,
                flow_ids: messages.map(|id| u64::from(id.0) + 1).collect(),
            };
            events.push((bar.start_ns, begin));
            events.extend(
                lasts.then(|| (bar.end_ns, Event { r#type: proto::SLICE_END, track_uuid, ..Event::default() })),
            );
        }
        events.sort_by_key(|&(at_ns, _)| at_ns);

        let interned = Interned {
            event_names: names.list(),
            debug_annotation_names: fields.list(),
            debug_annotation_string_values: values.list(),
        };
        let host = history.process.host.as_ref().map_or_else(String::new, |host| format!(" on {host}"));
        let process = Process { pid: number as i32, process_name: format!("rank {}{host}", history.rank) };
        let tracks = uuids.iter().map(|(&(track, row), &uuid)| {
            let name = if row == 0 { track.name() } else { format!("{} ({})", track.name(), row + 1) };
            Track { uuid, name: Some(name), parent_uuid: Some(root), process: None }
        });
        let tracks = [Track { uuid: root, process: Some(process), ..Track::default() }].into_iter().chain(tracks);
        let mut packets = vec![Packet { interned_data: Some(interned), ..packet(proto::STATE_CLEARED) }];
        packets.extend(tracks.map(|track| Packet { track_descriptor: Some(track), ..packet(0) }));
        for (at_ns, event) in events {
            packets.push(Packet { timestamp: Some(at_ns), track_event: Some(event), ..packet(proto::NEEDS_STATE) });
        }
        packets
    }

    fn facts(&self, history: &History, bar: &Bar) -> impl Iterator<Item = (&'static str, Value)> {
        let (key, timing) = (bar.what.key(history), self.timeline.timing(history.rank, bar.what));
        let group = key.filter(|_| matches!(bar.what, What::Op(_))).and_then(|key| self.members.get(&key.pg_id));
        let texts = [
            ("key", key.map(|key| key.to_string())),
            ("site", self.job.site(history.rank, bar.what.stack(history)).map(Site::to_string)),
            ("partners", self.timeline.peers(history.rank, bar.what).or_else(|| group.cloned())),
            ("state", bar.is_open.then(|| "never completed".to_owned())),
        ];
        let numbers = [
            ("bytes", bar.what.bytes(history)),
            ("waiting_ns", timing.map(|timing| timing.waiting_ns)),
            ("transfer_ns", timing.and_then(|timing| timing.transfer_ns)),
            ("last_rank", timing.map(|timing| timing.last_rank.0.into())),
            ("stalled_ns", bar.wait.and_then(|(_, stalled_ns)| stalled_ns)),
        ];
        let texts = texts.into_iter().filter_map(|(name, text)| Some((name, Value::Text(text?))));
        texts.chain(numbers.into_iter().filter_map(|(name, number)| Some((name, Value::Number(number?)))))
    }
}
