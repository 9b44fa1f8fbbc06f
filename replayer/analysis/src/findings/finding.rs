//! One thing that is wrong with a job.

use std::fmt;

use commtrace_model::CallId;
use commtrace_schemas::{OpKey, Rank, Site};
use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    MissingOp,
    ExtraOp,
    OpMismatch,
    SizeMismatch,
    DtypeMismatch,
    ReduceOpMismatch,
    RootMismatch,
    GroupMismatch,
    GroupOrder,
    P2pCycle,
    LazyInit,
    RankDied,
    RankStalled,
    UnexplainedHang,
    UnorderedGroups,
    ChainedGraphGroups,
    MixedGraphModes,
    NeverWaited,
    Straggler,
    Interrupted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The ranks disagree, or the job hung or died.
    Error,
    /// It went well here, and can go wrong elsewhere.
    Warning,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub severity: Severity,
    /// In ascending order. A rank that only waits for a culprit is not one.
    pub culprits: Vec<Rank>,
    /// The op in question, by its key on a culprit, or on another rank if the culprits never issued it.
    pub key: Option<OpKey>,
    /// The line to look at.
    #[serde(flatten, serialize_with = "Site::fields")]
    pub site: Option<Site>,
    pub message: String,
    /// Further facts, a line each: where the other ranks were, the links of a cycle, a traceback.
    pub details: Vec<String>,
    /// What to try.
    pub advice: &'static str,
    /// Where each culprit ran.
    pub processes: Vec<Placement>,
    /// The ranks' ops around the point where they part, the culprits' first.
    pub columns: Vec<Column>,
    /// The call of each rank at that point.
    #[serde(skip)]
    pub(super) anchors: Vec<(Rank, CallId)>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Placement {
    pub rank: Rank,
    pub host: Option<String>,
    pub pid: Option<u32>,
    pub gpu: Option<u32>,
    pub gpu_uuid: Option<String>,
}

/// What some ranks did alike.
#[derive(Clone, Debug, Serialize)]
pub struct Column {
    pub ranks: Vec<Rank>,
    pub before: Vec<Cell>,
    /// From the point of parting on.
    pub after: Vec<Cell>,
    /// How the ranks ended, or how much more they did.
    pub then: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Cell {
    pub call: String,
    pub key: Option<OpKey>,
    #[serde(flatten, serialize_with = "Site::fields")]
    pub site: Option<Site>,
}

impl Finding {
    /// A finding with the severity and the advice that are usual for its kind.
    pub(super) fn new(kind: Kind, culprits: impl IntoIterator<Item = Rank>, message: String) -> Self {
        let mut culprits: Vec<_> = culprits.into_iter().collect();
        culprits.sort_unstable();
        culprits.dedup();
        let (key, site, details, processes, columns, anchors) = Default::default();
        let (severity, advice) = (kind.severity(), kind.advice());
        Self { kind, severity, culprits, key, site, message, details, advice, processes, columns, anchors }
    }

    /// Its site's line, which unlike the site's callers does not depend on what other stacks the trace has.
    pub fn line(&self) -> Option<String> {
        self.site.as_ref().map(|site| site.line.clone())
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::MissingOp => "missing_op",
            Self::ExtraOp => "extra_op",
            Self::OpMismatch => "op_mismatch",
            Self::SizeMismatch => "size_mismatch",
            Self::DtypeMismatch => "dtype_mismatch",
            Self::ReduceOpMismatch => "reduce_op_mismatch",
            Self::RootMismatch => "root_mismatch",
            Self::GroupMismatch => "group_mismatch",
            Self::GroupOrder => "group_order",
            Self::P2pCycle => "p2p_cycle",
            Self::LazyInit => "lazy_init",
            Self::RankDied => "rank_died",
            Self::RankStalled => "rank_stalled",
            Self::UnexplainedHang => "unexplained_hang",
            Self::UnorderedGroups => "unordered_groups",
            Self::ChainedGraphGroups => "chained_graph_groups",
            Self::MixedGraphModes => "mixed_graph_modes",
            Self::NeverWaited => "never_waited",
            Self::Straggler => "straggler",
            Self::Interrupted => "interrupted",
        }
    }

    fn severity(self) -> Severity {
        use Kind::*;
        match self {
            UnorderedGroups | ChainedGraphGroups | MixedGraphModes | NeverWaited | Straggler | Interrupted => {
                Severity::Warning
            }
            _ => Severity::Error,
        }
    }

    pub(super) fn advice(self) -> &'static str {
        match self {
            Self::MissingOp => {
                "Look for a condition, an early return or a caught exception around this call that depends on the rank \
                 or its data. A rank with nothing to contribute must still make the call."
            }
            Self::ExtraOp => {
                "Make the call on every rank of the group, or on none. If ranks have different numbers of batches, pad \
                 or drop the last ones, or use DDP's join()."
            }
            Self::OpMismatch => {
                "Find the branch or loop bound that sends these ranks to different calls. Have the ranks agree on it \
                 first, with a broadcast or an all_reduce of the condition."
            }
            Self::SizeMismatch => "Pad the tensors to one size, or exchange the sizes before the data.",
            Self::DtypeMismatch => {
                "Cast to one dtype before the call. Look for a tensor that is made from a Python number, or outside \
                 autocast, on some ranks only."
            }
            Self::ReduceOpMismatch => "Pass the same ReduceOp on every rank.",
            Self::RootMismatch => "Pass the same root on every rank. src and dst are global ranks, also in a subgroup.",
            Self::GroupMismatch => {
                "Call new_group on every rank, members or not, with the same ranks and in the same order. Or pass \
                 use_local_synchronization=True."
            }
            Self::GroupOrder => "Use the groups in the same order on every rank.",
            Self::P2pCycle => {
                "Put these sends and receives into one batch_isend_irecv, or order them so that one rank receives \
                 while its peer sends."
            }
            Self::LazyInit => {
                "Pass device_id to init_process_group, or run a collective such as a barrier on the group before its \
                 first batch. `replay --init eager` shows whether that is enough."
            }
            Self::RankDied => "Read this rank's own log. The other ranks' errors are consequences.",
            Self::RankStalled => {
                "Find what the rank waits for at this line: a data loader, a file system, a lock or a kernel. If it is \
                 merely slow, raise the timeout."
            }
            Self::UnexplainedHang => {
                "Suspect the library, a device or the network. Read dmesg on these hosts, run with NCCL_DEBUG=WARN, \
                 and replay the trace on the same hosts."
            }
            Self::UnorderedGroups => "Wait for the first op before the second one uses its buffer.",
            Self::ChainedGraphGroups => "Capture each group's ops in a graph of its own, or run one of them eagerly.",
            Self::MixedGraphModes => "Have the ranks agree, in each step, on whether they launch the graph.",
            Self::NeverWaited => "Keep the handle and call wait() on it, or drop async_op=True.",
            Self::Straggler => {
                "Compare this rank's input sizes, data loading, GPU clocks and CPU load with the others'."
            }
            Self::Interrupted => "`replay` runs this trace up to the last point that all ranks reached.",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Serialize for Kind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
