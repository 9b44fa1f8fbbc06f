//! One op as a call of `torch.distributed`.

use commtrace_model::Transfer;
use commtrace_schemas::{Dtype, Op, OpKind, Rank, ReduceOp};

use super::{Script, list};

pub(super) struct Call {
    function: &'static str,
    arguments: String,
    is_p2p: bool,
}

impl Call {
    /// The call, or else why there is none.
    pub fn of(&Script { job, on_gloo }: &Script<'_>, rank: Rank, op: &Op) -> Result<Self, String> {
        let transfer = Transfer::of(job, rank, op)?;
        let group = &job.groups[&op.key.pg_id];
        let dtype =
            if transfer.dtype == Dtype::Float32 { String::new() } else { format!(", torch.{}", transfer.dtype) };
        let place = if group.runs_on_host() && !on_gloo { ".cpu()" } else { "" };
        let ones = |count| format!("ones({count}{dtype}){place}");
        let (input, output) = (ones(transfer.in_count), ones(transfer.out_count));
        let sent = || list(&(0..transfer.size).map(|to| transfer.sent_to(to)).collect::<Vec<_>>());
        let received = || list(&(0..transfer.size).map(|from| transfer.received_from(from)).collect::<Vec<_>>());
        let parts = |whole: &str, shares: String| format!("list({whole}.split({shares}))");
        let (root, at_root) = (group.ranks[transfer.root], transfer.position == transfer.root);
        let (peer, uneven) = (op.peer.unwrap_or_default(), transfer.is_uneven());

        let (function, mut arguments) = match transfer.kind {
            OpKind::AllReduce => ("all_reduce", vec![input]),
            OpKind::AllGather if uneven => ("all_gather", vec![parts(&output, received()), input]),
            OpKind::AllGather => ("all_gather_into_tensor", vec![output, input]),
            OpKind::ReduceScatter if uneven => ("reduce_scatter", vec![output, parts(&input, sent())]),
            OpKind::ReduceScatter => ("reduce_scatter_tensor", vec![output, input]),
            OpKind::AllToAll if uneven => ("all_to_all_single", vec![output, input, received(), sent()]),
            OpKind::AllToAll => ("all_to_all_single", vec![output, input]),
            OpKind::Broadcast => ("broadcast", vec![input, format!("src={root}")]),
            OpKind::Reduce => ("reduce", vec![input, format!("dst={root}")]),
            OpKind::Gather if at_root => ("gather", vec![input, parts(&output, received()), format!("dst={root}")]),
            OpKind::Gather => ("gather", vec![input, format!("dst={root}")]),
            OpKind::Scatter if at_root => ("scatter", vec![output, parts(&input, sent()), format!("src={root}")]),
            OpKind::Scatter => ("scatter", vec![output, format!("src={root}")]),
            OpKind::Barrier => ("barrier", Vec::new()),
            OpKind::Send => ("send", vec![input, peer.to_string()]),
            OpKind::Recv => ("recv", vec![output, peer.to_string()]),
            OpKind::Custom | OpKind::Unknown => return Err("torch has no such op".to_owned()),
        };
        // A trace does not hold the factor of a pre-multiplied sum.
        let reduction =
            transfer.reduction.filter(|reduction| !matches!(reduction, ReduceOp::Sum | ReduceOp::PremulSum));
        arguments.extend(reduction.map(|reduction| format!("op=dist.ReduceOp.{}", reduction.name().to_uppercase())));
        arguments.push(format!("group=group{}", group.pg_id));
        arguments.extend((op.kind.is_p2p() && op.tag != 0).then(|| format!("tag={}", op.tag)));
        Ok(Self { function, arguments: arguments.join(", "), is_p2p: op.kind.is_p2p() })
    }

    pub fn blocking(&self) -> String {
        format!("dist.{}({})", self.function, self.arguments)
    }

    pub fn in_flight(&self) -> String {
        let Self { function, arguments, is_p2p } = self;
        if *is_p2p {
            format!("dist.i{function}({arguments})")
        } else {
            format!("dist.{function}({arguments}, async_op=True)")
        }
    }

    pub fn in_batch(&self) -> String {
        format!("dist.P2POp(dist.i{}, {})", self.function, self.arguments)
    }
}
