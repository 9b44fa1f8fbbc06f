//! Takes in the rarer records, which are no calls.

use commtrace_schemas::tally::counted_tag;
use commtrace_schemas::{
    ChannelCounts, Data, End, EndState, Entry, GroupCounts, Handling, Lost, PgId, Rank, Record, Source,
};

use super::{Reader, Sort};
use crate::job::template::State;
use crate::{CallId, OpValues, UpdateValues};

/// What a `source` record says of its op.
#[derive(Clone, Copy)]
pub(super) struct Message {
    pg_id: PgId,
    pub peer: Rank,
    is_send: bool,
    /// As it is counted.
    tag: u8,
}

impl Message {
    fn of(&Source { key, peer, is_send, tag, .. }: &Source) -> Self {
        Self { pg_id: key.pg_id, peer, is_send, tag: counted_tag(tag) as u8 }
    }
}

impl Reader<'_> {
    pub(super) fn add_fact(&mut self, Entry { t_ns, record }: Entry) {
        let data = &mut self.data;
        self.has_facts |= !matches!(record, Record::End(_) | Record::Note(_) | Record::Lost(_));
        match record {
            Record::Process(process) => data.process = process,
            Record::Device(device) => data.device = Some(device),
            Record::Thread(thread) => {
                self.threads.set_caller(thread.id, thread.caller);
                data.background.retain(|&id| id != thread.id);
                data.background.extend(thread.background.then_some(thread.id));
                data.idle.on = thread.idles_on.map(|queue| (thread.id, queue)).or(data.idle.on.take());
                data.thread_names.extend(thread.name.map(|name| (thread.id, name)));
            }
            Record::Note(note) => self.add_note(note.text),
            Record::GraphCapture(capture) => self.graphs.begin(capture.graph, capture.stream),
            // Only a first one says anything that the records do not.
            Record::Counts(counts) if self.columns.issues.len() == 0 && self.marks.is_empty() => {
                (data.before, self.has_counts) = (counts, true)
            }
            Record::Lost(lost) => self.cut_off(&lost.reason),
            Record::Stream(stream) if stream.priority != 0 => _ = data.priorities.insert(stream.id, stream.priority),
            Record::Clock(clock) => data.clocks.push((t_ns, clock)),
            Record::Source(source) => drop(self.add_source(&source)),
            Record::Communicator(communicator) => data.communicators.push((t_ns, communicator)),
            Record::Stall(stall) => (data.stall, self.stalled_after) = (Some(stall), self.rows.len()),
            Record::Handling(handling) => self.add_handling(t_ns, handling),
            Record::HostSpan(span) => data.host_spans.push(span),
            Record::GpuClocks(clocks) => data.gpu_clocks.push((t_ns, clocks)),
            Record::Links(_) | Record::Health(_) => data.hardware.0.push(Entry { t_ns, record }),
            Record::Data(values) => _ = self.add_values(values),
            Record::Update(update) => {
                data.values.updates.push(UpdateValues { calls: self.calls as usize, update, parameters: Vec::new() })
            }
            Record::Parameters(parameters) => data.values.add_parameters(parameters),
            Record::End(end) => {
                data.stall.take_if(|_| end.state == EndState::Finished);
                (data.end, data.end_ns) = (end, t_ns);
            }
            _ => {}
        }
    }

    fn add_values(&mut self, Data { key, member, input, output, launch, touched }: Data) -> Option<()> {
        let key = self.keys.key(key);
        let target = match launch {
            Some(number) => {
                let row = self.graphs.launch_row(number.checked_sub(1)?.checked_sub(self.data.before.launches)?)?;
                self.graphs.find_op_in(row, self.rows[row as usize], key)?
            }
            None => self.find_op(key)?,
        };
        self.data.values.ops.push(OpValues { call: CallId(target.call), member, input, output, touched });
        Some(())
    }

    fn add_handling(&mut self, t_ns: Option<u64>, handling: Handling) {
        const NEAR: usize = 16;
        let (all, calls) = (&mut self.data.handling, self.calls);
        let same_thread = |at: &usize| all[*at].2.thread == handling.thread;
        let earlier = (all.len().saturating_sub(NEAR)..all.len()).rfind(same_thread);
        let is_of_creation = |call: CallId| {
            let row = self.rows.partition_point(|row| row.call < call.0).checked_sub(1).map(|at| self.rows[at]);
            row.is_some_and(|row| row.sort == Sort::Creation && row.state.has(State::FAILED))
        };
        let is_dropped =
            earlier.filter(|&at| all[at].2.exception.is_some() && !is_of_creation(all[at].0)).map(|at| all.remove(at));
        if is_dropped.is_none() || handling.exception.is_some() || handling.ended {
            all.push((CallId(calls), t_ns, handling));
        }
    }

    pub(super) fn add_note(&mut self, text: String) {
        if !self.data.notes.contains(&text) {
            self.data.notes.push(text);
        }
    }

    #[cold]
    pub(super) fn cut_off(&mut self, why: &str) {
        let reason = Lost::caveat(why);
        self.data.notes.push(reason.clone());
        (self.data.end, self.data.is_cut_off) = (End::unknown(reason), true);
    }

    fn add_source(&mut self, source @ &Source { key, peer, member, graph, .. }: &Source) -> Option<()> {
        let (key, member) = (self.keys.key(key), member.unwrap_or(0));
        let eager = self.find_op(key).filter(|it| graph.is_none() && self.rows[it.row as usize].sort == Sort::Issue);
        match eager {
            Some(target) => self.sources.push((target.row, member, Message::of(source))),
            None if graph.is_none() && !self.graphs.has_captured(key) => self.count_earlier(Message::of(source)),
            None => {
                self.ops.ops.amend(self.graphs.captured_op(graph, key, member)?, |op| op.peer = op.peer.or(Some(peer)))
            }
        }
        Some(())
    }

    /// An op from before the records had no peer yet, and so is not in their counts.
    pub(super) fn count_earlier(&mut self, Message { pg_id, peer, is_send, tag }: Message) {
        if !self.has_counts {
            return;
        }
        let groups = &mut self.data.before.groups;
        if groups.iter().all(|group| group.pg_id != pg_id) {
            groups.push(GroupCounts { pg_id, ..GroupCounts::default() });
        }
        if let Some(group) = groups.iter_mut().find(|group| group.pg_id == pg_id) {
            let (sent, received) = (is_send.into(), (!is_send).into());
            group.channels.push(ChannelCounts { peer, sent, received, tag: tag.into(), ..ChannelCounts::default() });
        }
    }
}
