//! Jobs that differ from the mesh in what repeats, or in what they have many of.

use std::io;

use commtrace_schemas::{Op, OpKind, Rank, Return};

use crate::Hang;
use crate::clock::hash;
use crate::layout::{DP, OTHERS, PP, TP, WORLD};
use crate::mesh::{ACTIVATIONS, BUCKET};
use crate::writer::{SYNC_LINE, Writer};

const HIDDEN: u64 = 4096;

/// Runs enough steps to reach `--ops`. Each ends with a norm over all ranks and a sync.
fn train(writer: &mut Writer, ops: u64, mut step: impl FnMut(&mut Writer, u64) -> io::Result<()>) -> io::Result<()> {
    for number in 0..writer.args.ops.div_ceil(ops + 1) {
        step(writer, number)?;
        writer.run_sync(WORLD, OpKind::AllReduce, [1, 1], 60)?;
        writer.sync()?;
        writer.end_step()?;
    }
    writer.finish()
}

/// Two layers of experts. Tokens go to their experts and back, in the forward pass and again in the backward pass.
pub fn experts(writer: &mut Writer) -> io::Result<()> {
    let (rank, ranks, seed) = (u64::from(writer.rank.0), u64::from(writer.args.ranks), writer.args.seed.unwrap_or(0));
    train(writer, 11, |writer, step| {
        for (layer, line) in [(0, 20), (1, 20), (1, 40), (0, 40)] {
            // Some experts are more popular than others, and some pairs exchange nothing.
            let split = |from, to| HIDDEN * (hash(&[seed, step, layer, from, to]) % (16 + hash(&[layer, to]) % 48));
            let sent: Vec<u64> = (0..ranks).map(|peer| split(rank, peer)).collect();
            let received: Vec<u64> = (0..ranks).map(|peer| split(peer, rank)).collect();
            if line == 20 {
                writer.run_sync(WORLD, OpKind::AllToAll, [ranks; 2], 18)?;
            }
            for (ins, outs, line) in [(&sent, &received, line), (&received, &sent, line + 2)] {
                let op = writer.op(WORLD, OpKind::AllToAll, [ins, outs].map(|splits| splits.iter().sum()), line)?;
                let issued = writer.issue([Op { in_splits: ins.clone(), out_splits: outs.clone(), ..op }])?;
                writer.wait(issued, true, line + 1)?;
            }
        }
        writer.run(WORLD, OpKind::AllReduce, [BUCKET; 2], 50)
    })
}

/// 1F1B in ticks of one pass. After a forward pass a stage talks to the next one, and after a backward pass to the last.
pub fn pipeline(writer: &mut Writer) -> io::Result<()> {
    let (own, width) = (writer.groups(), writer.args.ranks / writer.args.pp);
    let (stages, stage) = (i64::from(writer.args.pp), i64::from(writer.rank.0 / width));
    let microbatches = 2 * stages;
    let runs = |tick: i64, first: i64| (0..2 * microbatches).contains(&(tick - first)) && (tick - first) % 2 == 0;
    let works = |tick| runs(tick, stage) || runs(tick, 2 * stages - 1 - stage);
    // A batch that leaves members out cannot be the first use of a communicator.
    writer.run_sync(own[PP], OpKind::AllReduce, [1, 1], 12)?;
    train(writer, 8 * microbatches as u64 + 1, |writer, _| {
        for tick in 0..2 * (stages + microbatches - 1) {
            let (slot, forward) = (writer.clock.slot, (tick - stage) % 2 == 0);
            let line = if forward { 20 } else { 40 };
            if works(tick) {
                writer.run_sync(own[TP], OpKind::AllReduce, [ACTIVATIONS; 2], line)?;
                writer.run_sync(own[TP], OpKind::AllReduce, [ACTIVATIONS; 2], line + 1)?;
            }
            writer.clock.slot = slot + 2;
            if (0..stages).contains(&(stage + if forward { 1 } else { -1 })) && (works(tick) || works(tick + 1)) {
                let peer = Some(Rank(if forward { writer.rank.0 + width } else { writer.rank.0 - width }));
                let send = Op { peer, ..writer.op(own[PP], OpKind::Send, [ACTIVATIONS, 0], line + 4)? };
                let (in_count, out_count, in_addr) = (send.out_count, send.in_count, Some(writer.clock.address()));
                let recv = Op { kind: OpKind::Recv, in_count, out_count, in_addr, ..send.clone() };
                let members = [works(tick).then_some(send), works(tick + 1).then_some(recv)].into_iter().flatten();
                let batch: Vec<Op> = members.zip(0..).map(|(op, at)| Op { member: Some(at), ..op }).collect();
                let issued = writer.issue(batch)?;
                writer.wait(issued, true, line + 5)?;
            }
            writer.clock.slot = slot + 3;
        }
        writer.run(own[DP], OpKind::AllReduce, [BUCKET + stage as u64; 2], 50)
    })
}

/// An all-reduce on each small group. A rank's nth such group is of the nth round through all ranks.
pub fn groups(writer: &mut Writer) -> io::Result<()> {
    let (small, rounds) = (&writer.groups()[OTHERS..], writer.layout.of_rank.iter().map(Vec::len).max());
    let rounds = (rounds.unwrap_or(OTHERS) - OTHERS) as u64;
    train(writer, rounds, |writer, _| {
        for &pg_id in small {
            writer.run(pg_id, OpKind::AllReduce, [HIDDEN * (1 + hash(&[pg_id.0.into()]) % 64); 2], 20)?;
        }
        writer.clock.slot += rounds - small.len() as u64;
        Ok(())
    })
}

/// Ops of many kinds and sizes, each from its own line. The last of a step is on all ranks, and a hang is there.
pub fn sites(writer: &mut Writer) -> io::Result<()> {
    let (args, layout) = (writer.args, writer.layout);
    let mut groups = vec![writer.groups()[TP], writer.groups()[DP]];
    groups.retain(|pg_id| layout.groups[pg_id.index()].ranks.len() > 1);
    let steps = args.ops.div_ceil(args.sites.into());
    for step in 1..=steps {
        for site in 1..args.sites {
            let (pg_id, count) = (groups[site as usize % groups.len()], 256 * (1 + hash(&[site.into()]) % 4096));
            let whole = count * layout.groups[pg_id.index()].ranks.len() as u64;
            let (kind, counts) = match site % 5 {
                0 => (OpKind::Broadcast, [count; 2]),
                1 => (OpKind::AllGather, [count, whole]),
                2 => (OpKind::ReduceScatter, [whole, count]),
                _ => (OpKind::AllReduce, [count; 2]),
            };
            writer.run_sync(pg_id, kind, counts, 100 + site)?;
        }
        let hang = args.hang.filter(|_| step == steps);
        let fault = hang.filter(|_| writer.is_culprit());
        if fault == Some(Hang::Stall) {
            return writer.stall(55);
        }
        let last = writer.op(WORLD, OpKind::AllReduce, [BUCKET + if fault.is_some() { 1024 } else { 0 }; 2], 56)?;
        let last = writer.issue([last])?;
        writer.wait(last, hang.is_none(), 57)?;
        writer.sync()?;
        if hang.is_some() {
            return writer.stall(SYNC_LINE);
        }
        writer.end_step()?;
    }
    writer.finish()
}

/// Passes through 16 layers, each with its own number of requests. One in eight also reads a prompt.
pub fn server(writer: &mut Writer) -> io::Result<()> {
    const LAYERS: u64 = 16;
    const VOCABULARY: u64 = 16_000;
    let (args, tp) = (writer.args, writer.groups()[TP]);
    for pass in 0..args.ops.div_ceil(2 * LAYERS + 2) {
        let draw = |what| hash(&[args.seed.unwrap_or(0), tp.0.into(), pass, what]);
        let requests = 1 + draw(0) % 256;
        let tokens = requests + if draw(1) % 8 == 0 { draw(2) % 4096 } else { 0 };
        for line in [18].into_iter().chain((0..LAYERS).flat_map(|_| [20, 22])) {
            writer.run_sync(tp, OpKind::AllReduce, [tokens * HIDDEN; 2], line)?;
        }
        let logits = requests * VOCABULARY;
        writer.run_sync(tp, OpKind::AllGather, [logits, logits * u64::from(args.tp)], 30)?;
        writer.sync()?;
        writer.put(Return::default())?;
    }
    writer.finish()
}
