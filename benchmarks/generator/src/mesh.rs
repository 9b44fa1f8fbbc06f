//! A tensor-, pipeline- and data-parallel job, or one that launches a graph. Published figures rest on its records.

use std::io;

use commtrace_schemas::{Done, Dtype, GraphCapture, GraphId, GraphLaunch, Op, OpKind, Rank, Return, StreamId};

use crate::Hang;
use crate::layout::{DP, OTHERS, PP, TP, WORLD};
use crate::writer::{SYNC_LINE, Writer};

const OPS_IN_A_STEP: u64 = 20;
const LAYERS: u32 = 3;
pub const ACTIVATIONS: u64 = 1 << 20;
pub const BUCKET: u64 = 6 << 20;
const GRAPH: GraphId = GraphId(0);

pub fn write(writer: &mut Writer) -> io::Result<()> {
    set_up(writer)?;
    let args = writer.args;
    let steps = args.ops.div_ceil(args.graph_ops.unwrap_or(OPS_IN_A_STEP));
    for step in 1..=steps {
        let hang = args.hang.filter(|_| step == steps);
        if args.graph_ops.is_some() { decode(writer, step, hang) } else { train(writer, step, hang) }?;
        if hang.is_some() {
            let stopped = writer.is_culprit() && (hang == Some(Hang::Stall) || args.graph_ops.is_some());
            return writer.stall(if stopped { 55 } else { SYNC_LINE });
        }
        writer.end_step()?;
    }
    writer.finish()
}

fn set_up(writer: &mut Writer) -> io::Result<()> {
    let groups = writer.layout.groups.len() as u64;
    for &pg_id in &writer.groups()[OTHERS..] {
        writer.clock.slot = groups + u64::from(pg_id.0);
        writer.run(pg_id, OpKind::AllReduce, [1, 1], 12)?;
    }
    writer.clock.slot = 2 * groups;
    if let Some(ops) = writer.args.graph_ops {
        writer.put(GraphCapture { graph: GRAPH, stream: StreamId(1), ..GraphCapture::default() })?;
        for _ in 0..ops {
            let op = writer.op(writer.groups()[TP], OpKind::AllReduce, [4096; 2], 14)?;
            writer.put(Op { graph: Some(GRAPH), stream: StreamId(1), is_async: false, ..op })?;
        }
    }
    Ok(())
}

/// A step, as far as the host's sync at its end.
fn train(writer: &mut Writer, step: u64, hang: Option<Hang>) -> io::Result<()> {
    let (args, tp, dp) = (writer.args, writer.groups()[TP], writer.groups()[DP]);
    let (part, whole) = (ACTIVATIONS, ACTIVATIONS * u64::from(args.tp));
    let mut buckets = Vec::new();
    for (backward, line) in [(false, 20), (true, 40)] {
        for layer in 0..LAYERS {
            writer.run(tp, OpKind::AllGather, [part, whole], line)?;
            writer.run(tp, OpKind::ReduceScatter, [whole, part], line + 2)?;
            if backward && layer + 1 < LAYERS {
                let bucket = writer.op(dp, OpKind::AllReduce, [BUCKET + u64::from(layer); 2], 50)?;
                buckets.push(writer.issue([bucket])?);
            }
        }
        shift(writer, backward, line + 4)?;
    }
    let (fault, mut count) = (hang.filter(|_| writer.is_culprit()), BUCKET / 2);
    buckets.into_iter().try_for_each(|bucket| writer.wait(bucket, true, 54))?;
    match fault {
        Some(Hang::Stall) => return Ok(()),
        Some(Hang::Size) => count += 1024,
        _ => {}
    }
    if fault == Some(Hang::Skip) {
        writer.clock.slot += 1;
    } else {
        let mut last = writer.op(dp, OpKind::AllReduce, [count; 2], 56)?;
        if writer.is_culprit() && args.wrong_dtype == Some(step) {
            last.dtype = Dtype::Float16;
        }
        let last = writer.issue([last])?;
        writer.wait(last, hang.is_none() || writer.layout.of_rank[args.culprit as usize][DP] != dp, 57)?;
    }
    let norm = writer.op(WORLD, OpKind::AllReduce, [1, 1], 60)?;
    let norm = writer.issue([norm])?;
    writer.wait(norm, hang.is_none(), 61)?;
    writer.sync()
}

fn decode(writer: &mut Writer, launch: u64, hang: Option<Hang>) -> io::Result<()> {
    if hang.is_some() && writer.is_culprit() {
        return Ok(());
    }
    let (args, tp) = (writer.args, writer.groups()[TP]);
    let (stack, span) = (writer.stack(70)?, writer.clock.next_slot(tp));
    writer.put(GraphLaunch { graph: GRAPH, stack, ..GraphLaunch::default() })?;
    writer.put(Return::default())?;
    if hang.is_none() || writer.rank.0 / args.tp != args.culprit / args.tp {
        writer.done(Done { launch: Some(launch), ..Done::default() }, span)?;
    }
    writer.sync()
}

/// Passes activations round the pipeline, as an interleaved schedule does. A job without one broadcasts instead.
fn shift(writer: &mut Writer, backward: bool, line: u32) -> io::Result<()> {
    let (args, own) = (writer.args, writer.groups());
    if args.pp == 1 {
        return (0..2).try_for_each(|_| writer.run(own[TP], OpKind::Broadcast, [ACTIVATIONS; 2], line));
    }
    let (ranks, stage) = (args.ranks, args.ranks / args.pp);
    let mut peers = [stage, ranks - stage].map(|step| Some(Rank((writer.rank.0 + step) % ranks)));
    peers.rotate_left(usize::from(backward));
    let send = Op { peer: peers[0], member: Some(0), ..writer.op(own[PP], OpKind::Send, [ACTIVATIONS, 0], line)? };
    let (kind, in_count, out_count) = (OpKind::Recv, Some(0), Some(ACTIVATIONS));
    let recv = Op { peer: peers[1], member: Some(1), kind, in_count, out_count, ..send.clone() };
    let batch = writer.issue([send, recv])?;
    writer.wait(batch, true, line + 1)
}
