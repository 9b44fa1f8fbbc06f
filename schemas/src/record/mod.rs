//! The record types. Their doc comments are the field reference in `SPEC.md` and the JSON Schema.

mod calls;
mod context;
mod data;
mod hardware;
mod outcomes;
mod samples;

pub use calls::*;
pub use context::*;
pub use data::*;
pub use hardware::*;
pub use outcomes::*;
pub use samples::*;
use schemars::{Schema, SchemaGenerator};
use serde::de::SeqAccess;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::positional::{Fields, skip_rest};
use crate::{GraphId, PgId, StackId};

macro_rules! record_types {
    ($($code:literal $event:literal $name:ident,)*) => {
        /// Any record. Serde sees just its fields: `stream` and `jsonl` each add its type in their own way.
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
        #[serde(untagged)]
        pub enum Record {
            $($name($name),)*
        }

        $(impl From<$name> for Record {
            fn from(fields: $name) -> Self {
                Self::$name(fields)
            }
        })*

        impl Record {
            const EVENTS: &[&str] = &[$($event,)*];

            /// The record type's name in the JSON Lines form.
            pub fn event(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => $event,)*
                }
            }

            /// Each record type's number, name and fields.
            pub(crate) fn schemas(generator: &mut SchemaGenerator) -> Vec<(u64, &'static str, Schema)> {
                vec![$(($code, $event, <$name as schemars::JsonSchema>::json_schema(generator)),)*]
            }

            pub(crate) fn from_event<'de, D: Deserializer<'de>>(event: &str, fields: D) -> Result<Self, D::Error> {
                match event {
                    $($event => <$name as Deserialize>::deserialize(fields).map(Self::$name),)*
                    _ => Err(serde::de::Error::unknown_variant(event, Self::EVENTS)),
                }
            }

            /// Writes `[type, dt, fields…]`.
            pub(crate) fn write_array<S: Serializer>(&self, dt: Option<i64>, serializer: S) -> Result<S::Ok, S::Error> {
                match self {
                    $(Self::$name(fields) => write_array($code, dt, fields, serializer),)*
                }
            }

            /// Reads the fields of a record of type `code`, or skips them if the type is from a later release.
            pub(crate) fn read_array<'de, A: SeqAccess<'de>>(code: u64, array: &mut A) -> Result<Option<Self>, A::Error> {
                match code {
                    $($code => $name::read_fields(array).map(|fields| Some(Self::$name(fields))),)*
                    _ => skip_rest(array).map(|()| None),
                }
            }
        }
    };
}

record_types! {
    1 "run" Run,
    2 "group" Group,
    3 "process" Process,
    4 "device" Device,
    5 "stack" Stack,
    6 "thread" Thread,
    7 "stream" Stream,
    8 "note" Note,

    20 "op" Op,
    21 "wait" Wait,
    22 "return" Return,
    23 "step" Step,
    24 "new_group" NewGroup,
    25 "destroy_group" DestroyGroup,
    26 "graph_capture" GraphCapture,
    27 "graph_launch" GraphLaunch,
    28 "event_record" EventRecord,
    29 "stream_wait" StreamWait,
    30 "host_sync" HostSync,
    31 "compute" Compute,

    40 "done" Done,
    41 "waited" Waited,
    42 "source" Source,
    43 "communicator" Communicator,
    44 "clock" Clock,
    45 "counts" Counts,
    46 "stall" Stall,
    47 "lost" Lost,
    48 "end" End,
    49 "reached" Reached,
    50 "handling" Handling,
    51 "host_span" HostSpan,
    52 "gpu_clocks" GpuClocks,
    53 "links" Links,
    54 "health" Health,
    55 "data" Data,
    56 "update" Update,
    57 "parameters" Parameters,
}

fn write_array<S: Serializer>(code: u8, dt: Option<i64>, fields: &impl Fields, to: S) -> Result<S::Ok, S::Error> {
    use serde::ser::SerializeSeq;
    let len = fields.written_len();
    let mut array = to.serialize_seq(Some(2 + len))?;
    array.serialize_element(&code)?;
    array.serialize_element(&dt)?;
    fields.write_fields(len, &mut array)?;
    array.end()
}

impl Record {
    /// Whether later records lean on it, so that a reader of a rank's tail needs it too.
    pub fn is_lasting(&self) -> bool {
        match self {
            Self::Run(_) | Self::Group(_) | Self::Process(_) | Self::Device(_) | Self::Stack(_) | Self::Thread(_) => {
                true
            }
            Self::Stream(_) | Self::Note(_) | Self::NewGroup(_) | Self::GraphCapture(_) | Self::Communicator(_) => true,
            Self::DestroyGroup(_) => true,
            _ => self.captured_in().is_some(),
        }
    }

    /// The graph of whose body it is a part.
    pub(crate) fn captured_in(&self) -> Option<GraphId> {
        match self {
            Self::Op(Op { graph, .. })
            | Self::Wait(Wait { graph, .. })
            | Self::Source(Source { graph, .. })
            | Self::EventRecord(EventRecord { graph, .. })
            | Self::StreamWait(StreamWait { graph, .. }) => *graph,
            _ => None,
        }
    }

    /// Whether it adds to a rank's counts. A `counts` record before the first of these means that the rank begins late.
    pub(crate) fn is_counted(&self) -> bool {
        matches!(self, Self::Op(Op { graph: None, .. }) | Self::GraphLaunch(_) | Self::Step(_))
    }

    pub(crate) fn is_counts(&self) -> bool {
        matches!(self, Self::Counts(_))
    }

    /// The `stack` field of a record that has one.
    pub fn stack_mut(&mut self) -> Option<&mut Option<StackId>> {
        match self {
            Self::Op(call) => Some(&mut call.stack),
            Self::Wait(call) => Some(&mut call.stack),
            Self::NewGroup(call) => Some(&mut call.stack),
            Self::DestroyGroup(call) => Some(&mut call.stack),
            Self::GraphCapture(call) => Some(&mut call.stack),
            Self::GraphLaunch(call) => Some(&mut call.stack),
            Self::HostSync(call) => Some(&mut call.stack),
            Self::Update(update) => Some(&mut update.stack),
            _ => None,
        }
    }

    /// Calls `visit` on every group id in the record.
    pub fn for_each_pg_id(&mut self, mut visit: impl FnMut(&mut PgId)) {
        match self {
            Self::Group(group) => std::iter::once(&mut group.pg_id).chain(&mut group.parent).for_each(visit),
            Self::Op(Op { key, .. }) | Self::Source(Source { key, .. }) | Self::Data(Data { key, .. }) => {
                visit(&mut key.pg_id)
            }
            Self::Wait(Wait { key, .. }) | Self::Waited(Waited { key, .. }) | Self::Done(Done { key, .. }) => {
                key.iter_mut().for_each(|key| visit(&mut key.pg_id));
            }
            Self::NewGroup(NewGroup { pg_id, .. })
            | Self::DestroyGroup(DestroyGroup { pg_id, .. })
            | Self::Communicator(Communicator { pg_id, .. }) => visit(pg_id),
            Self::Counts(counts) => counts.groups.iter_mut().for_each(|group| visit(&mut group.pg_id)),
            _ => {}
        }
    }
}
