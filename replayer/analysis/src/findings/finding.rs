//! One thing that is wrong with a job.

use std::fmt;

use commtrace_model::CallId;
use commtrace_schemas::{Difference, OpKey, Rank, Site};
use serde::{Serialize, Serializer};

use super::StuckLink;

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
    NonFinite,
    DataMismatch,
    ReplicasDiverged,
    UnorderedGroups,
    ChainedGraphGroups,
    MixedGraphModes,
    NeverWaited,
    SkippedOptimizerStep,
    Straggler,
    Waiting,
    Interrupted,
}

/// How sure it is that the culprits are the ones at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Confidence {
    /// The trace fits another story too.
    Suspected,
    Proved,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultIn {
    /// It would happen on any machine.
    Code,
    Host,
    Unknown,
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
    pub confidence: Confidence,
    pub fault_in: FaultIn,
    /// In ascending order. A rank that only waits for a culprit is not one.
    pub culprits: Vec<Rank>,
    /// The op in question, by its key on a culprit, or on another rank if the culprits never issued it.
    pub key: Option<OpKey>,
    /// For a finding about data, the number of its step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<usize>,
    /// The parameter in question.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parameter: Option<String>,
    /// The line to look at.
    #[serde(flatten, serialize_with = "Site::fields")]
    pub site: Option<Site>,
    /// The job's lines further out through which it came to that one, innermost first.
    pub called_from: Vec<String>,
    pub message: String,
    /// Further facts, a line each: where the other ranks were, the links of a cycle, a traceback.
    pub details: Vec<String>,
    /// What to try.
    pub advice: &'static str,
    /// Where each culprit ran.
    pub processes: Vec<Placement>,
    /// Where the data of a hung op has stopped, if NCCL's counters tell.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<StuckLink>,
    /// Every op that a `data_mismatch` stands for, earliest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub wrong_ops: Vec<WrongOp>,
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

#[derive(Clone, Debug, Serialize)]
pub struct WrongOp {
    /// Those whose output was wrong. The rest is as the first of them has it.
    pub ranks: Vec<Rank>,
    pub key: Option<OpKey>,
    pub step: usize,
    #[serde(flatten, serialize_with = "Site::fields")]
    pub site: Option<Site>,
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
    /// A finding with the severity, the confidence, the fault and the advice that are usual for its kind.
    pub(super) fn new(kind: Kind, culprits: impl IntoIterator<Item = Rank>, message: String) -> Self {
        let mut culprits: Vec<_> = culprits.into_iter().collect();
        culprits.sort_unstable();
        culprits.dedup();
        let (key, step, parameter, site, called_from, details, processes, links, wrong_ops, columns, anchors) =
            Default::default();
        let (severity, confidence, fault_in, advice) =
            (kind.severity(), kind.confidence(), kind.fault_in(), kind.advice());
        Self {
            kind,
            severity,
            confidence,
            fault_in,
            culprits,
            key,
            step,
            parameter,
            site,
            called_from,
            message,
            details,
            advice,
            processes,
            links,
            wrong_ops,
            columns,
            anchors,
        }
    }

    pub(super) fn proved_if(self, is_proved: bool) -> Self {
        Self { confidence: if is_proved { Confidence::Proved } else { Confidence::Suspected }, ..self }
    }

    pub fn is_proved(&self) -> bool {
        self.confidence == Confidence::Proved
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
    pub(super) fn of(difference: Difference) -> Self {
        match difference {
            Difference::Kind => Self::OpMismatch,
            Difference::Dtype => Self::DtypeMismatch,
            Difference::Size => Self::SizeMismatch,
            Difference::Root => Self::RootMismatch,
            Difference::ReduceOp => Self::ReduceOpMismatch,
        }
    }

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
            Self::NonFinite => "non_finite",
            Self::DataMismatch => "data_mismatch",
            Self::ReplicasDiverged => "replicas_diverged",
            Self::UnorderedGroups => "unordered_groups",
            Self::ChainedGraphGroups => "chained_graph_groups",
            Self::MixedGraphModes => "mixed_graph_modes",
            Self::NeverWaited => "never_waited",
            Self::SkippedOptimizerStep => "skipped_optimizer_step",
            Self::Straggler => "straggler",
            Self::Waiting => "waiting",
            Self::Interrupted => "interrupted",
        }
    }

    /// Whether it is about the values that ops carried, which no replay repeats.
    pub fn is_about_data(self) -> bool {
        matches!(self, Self::NonFinite | Self::DataMismatch | Self::ReplicasDiverged)
    }

    fn severity(self) -> Severity {
        use Kind::*;
        match self {
            UnorderedGroups | ChainedGraphGroups | MixedGraphModes | NeverWaited | SkippedOptimizerStep | Straggler
            | Waiting | Interrupted => Severity::Warning,
            _ => Severity::Error,
        }
    }

    /// What a rank's own records show is proved. That it is the one of several which is wrong takes more.
    fn confidence(self) -> Confidence {
        use Kind::*;
        match self {
            LazyInit | RankDied | RankStalled | UnorderedGroups | ChainedGraphGroups | MixedGraphModes
            | NeverWaited | SkippedOptimizerStep | Waiting | Interrupted => Confidence::Proved,
            _ => Confidence::Suspected,
        }
    }

    fn fault_in(self) -> FaultIn {
        use Kind::*;
        match self {
            RankDied | RankStalled | UnexplainedHang | ReplicasDiverged | Straggler | Waiting | Interrupted => {
                FaultIn::Unknown
            }
            _ => FaultIn::Code,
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
            Self::NonFinite => {
                "Look at that rank's batch in that step, and at what it computes before this line. If the same batch \
                 is finite on another GPU, suspect this one."
            }
            Self::DataMismatch => {
                "Read dmesg and the ECC counts on these hosts, and run `replay --soak --verify` there. If that is \
                 clean, look for a kernel of the job's own that writes to the buffer."
            }
            Self::ReplicasDiverged => {
                "Look for what one rank does to its gradients or parameters alone: clipping or a learning rate that \
                 depends on its own data, a skipped step, a checkpoint loaded on one rank."
            }
            Self::UnorderedGroups => "Wait for the first op before the second one uses its buffer.",
            Self::ChainedGraphGroups => "Capture each group's ops in a graph of its own, or run one of them eagerly.",
            Self::MixedGraphModes => "Have the ranks agree, in each step, on whether they launch the graph.",
            Self::NeverWaited => "Keep the handle and call wait() on it, or drop async_op=True.",
            Self::SkippedOptimizerStep => {
                "Have the ranks agree on whether to step, with an all_reduce of the condition, as a loss scaler does."
            }
            Self::Waiting => {
                "Nothing, if this is a checkpoint or an evaluation. Check again later, or with --hang-timeout."
            }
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
