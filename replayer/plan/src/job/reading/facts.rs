//! Takes in the rarer records, which are no calls.

use commtrace_schemas::{End, EndState, Entry, Record, Source};

use super::{Reader, Sort};

impl Reader<'_> {
    pub(super) fn add_fact(&mut self, Entry { t_ns, record }: Entry) {
        let data = &mut self.data;
        self.has_facts |= !matches!(record, Record::End(_) | Record::Note(_) | Record::Lost(_));
        match record {
            Record::Process(process) => data.process = process,
            Record::Device(device) => data.device = Some(device),
            Record::Thread(thread) => self.threads.set_caller(thread.id, thread.caller),
            Record::Note(note) => self.add_note(note.text),
            Record::GraphCapture(capture) => self.graphs.begin(capture.graph, capture.stream),
            // Only a first one says anything that the records do not.
            Record::Counts(counts) if self.columns.seq.len() == 0 && self.marks.is_empty() => data.before = counts,
            Record::Lost(lost) => self.cut_off(&lost.reason),
            Record::Stream(stream) if stream.priority != 0 => _ = data.priorities.insert(stream.id, stream.priority),
            Record::Clock(clock) => data.clocks.push((t_ns, clock)),
            Record::Source(source) => drop(self.add_source(&source)),
            Record::Communicator(communicator) => data.communicators.push((t_ns, communicator)),
            Record::Stall(stall) => data.stall = Some(stall),
            Record::End(end) => {
                data.stall.take_if(|_| end.state == EndState::Finished);
                (data.end, data.end_ns) = (end, t_ns);
            }
            _ => {}
        }
    }

    pub(super) fn add_note(&mut self, text: String) {
        if !self.data.notes.contains(&text) {
            self.data.notes.push(text);
        }
    }

    #[cold]
    pub(super) fn cut_off(&mut self, why: &str) {
        let reason = format!("its records are cut off: {why}");
        self.data.notes.push(reason.clone());
        (self.data.end, self.is_cut_off) = (End::unknown(reason), true);
    }

    fn add_source(&mut self, &Source { key, peer, member, graph }: &Source) -> Option<()> {
        let (key, member) = (self.keys.key(key), member.unwrap_or(0));
        let eager = self.find_op(key).filter(|it| graph.is_none() && self.rows[it.row as usize].sort == Sort::Issue);
        match eager {
            Some(target) => self.sources.push((target.row, member, peer)),
            None => {
                self.ops.ops.amend(self.graphs.captured_op(graph, key, member)?, |op| op.peer = op.peer.or(Some(peer)))
            }
        }
        Some(())
    }
}
