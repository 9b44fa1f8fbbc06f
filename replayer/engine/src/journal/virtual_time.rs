//! The journal of a simulated rank, which is told the time.

use commtrace_model::sim::Happening;
use commtrace_model::{CallId, LaneId};
use commtrace_schemas::{Clock, Device, End, EndState, Entry, HostSync, Process, Record};

use super::Note;
use super::memory::{Event, Events, Records};
use crate::script::Script;

pub(crate) struct VirtualJournal {
    records: Records,
    /// By launch: its call, its place in that, and how many ops it has.
    launches: Vec<(CallId, Option<u32>, u32)>,
    unfinished: Vec<Entry>,
    has_ended: bool,
}

impl VirtualJournal {
    pub fn new(script: Script, host: Option<String>) -> Self {
        let Script { program, launches, calls, stacks, unfinished, .. } = script;
        let opening = [
            Record::from(Process { host, ..Process::default() }),
            Device { kind: "sim".to_owned(), tracks_completion: true, ..Device::default() }.into(),
            // All hosts have one clock.
            Clock::default().into(),
        ];
        let launches =
            program.launches.iter().zip(launches).map(|(launch, it)| (launch.call, it.member, it.items.len() as u32));
        let records = Records {
            events: Events::new(opening.map(Entry::untimed).into()),
            calls,
            stacks,
            stalled_ns: None,
            ops_completed: 0,
        };
        Self { records, launches: launches.collect(), unfinished, has_ended: false }
    }

    pub fn note(&mut self, t_ns: u64, happening: Happening, round: u32, is_last_round: bool) {
        let Records { events, calls, ops_completed, .. } = &mut self.records;
        let mut push = |event| events.push(t_ns, event);
        let stops_short = is_last_round && !self.unfinished.is_empty();
        match happening {
            Happening::Enter(_, call) => push(Event::Note(Note::Enter(call, round))),
            Happening::Leave(lane, call) if calls.returns(call) => push(Event::Note(Note::Leave(lane))),
            Happening::Step(lane, stream, is_first) if round == 0 || !is_first => {
                push(Event::Note(Note::Step(lane, stream)))
            }
            Happening::Compute(lane, stream, ns) => push(Event::Note(Note::Compute(lane, stream, ns))),
            Happening::Done(launch, duration_ns) => {
                let (call, member, ops) = self.launches[launch.index()];
                push(Event::Done { call, round, member, duration_ns });
                *ops_completed += u64::from(ops);
            }
            Happening::RanOut if stops_short => {
                self.unfinished.iter().for_each(|entry| push(Event::Record(entry.record.clone().into())));
                self.has_ended = true;
            }
            Happening::RanOut => push(Event::Record(Box::new(HostSync::default().into()))),
            Happening::Drained if !stops_short => {
                push(Event::Note(Note::Leave(LaneId(0))));
                if is_last_round {
                    push(Event::Record(Box::new(End::new(EndState::Finished).into())));
                    self.has_ended = true;
                }
            }
            Happening::Leave(..) | Happening::Step(..) | Happening::Drained => {}
        }
    }

    pub fn end(self, t_ns: u64) -> Records {
        Records { stalled_ns: (!self.has_ended).then_some(t_ns), ..self.records }
    }
}
