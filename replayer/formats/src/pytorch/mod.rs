//! A job as a script that needs only torch, for a bug report.
//!
//! Ranks that make the same calls share a branch. The script ends in a barrier on a group of its own, so that a rank
//! which is done closes no connection under the others. A rank that stalled or died while others waited for it sleeps.

mod calls;
mod op;

use std::collections::BTreeSet;
use std::io::{self, Write};

use commtrace_model::{Action, Blocked, Call, History, Job, Options, Plan, simulate};
use commtrace_schemas::{EndState, Group, Init, PgId, Rank};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

/// So many ranks' lines are made at a time, before those that are alike are dropped.
const BATCH_RANKS: usize = 16;

struct Script<'a> {
    job: &'a Job,
    /// Whether all its groups are gloo's.
    on_gloo: bool,
}

/// Some lines, and the ranks that run them.
type Branch = (String, Vec<Rank>);

pub fn write(job: &Job, mut out: impl Write) -> io::Result<()> {
    let script = Script { job, on_gloo: job.groups.values().all(Group::runs_on_host) };
    let creations = |history: &History| -> Vec<PgId> {
        history.calls.like(|call| matches!(call.action(), Action::NewGroup)).filter_map(Call::new_group).collect()
    };
    // If ranks create different groups, that may be the bug, and each has to make its own calls.
    let longest = job.ranks.par_iter().map(creations).max_by_key(Vec::len).unwrap_or_default();
    let plan = Plan::for_simulation(job, &Options::default());
    let all_blocked = simulate(&plan).all_blocked;
    let in_branches = job.ranks.par_iter().any(|history| !longest.starts_with(&creations(history)))
        || all_blocked.iter().any(|blocked| plan.splits.contains_key(&blocked.reason.comm(&plan)));
    drop(plan);
    let created = FxHashSet::from_iter(job.ranks.iter().take_while(|_| in_branches).flat_map(creations));
    let groups = job.groups.values().filter(|group| !created.contains(&group.pg_id) || script.is_default(group));
    let groups: String = groups.map(|group| script.creation(group) + "\n").collect();

    let (mut branches, stopped) = (FxHashMap::<_, Vec<Rank>>::default(), stopped_ranks(job, &all_blocked));
    for ranks in job.ranks.chunks(BATCH_RANKS) {
        let lines = Vec::from_par_iter(ranks.par_iter().map(|history| calls::lines(&script, history, in_branches)));
        for (history, mut lines) in ranks.iter().zip(lines) {
            if stopped.contains(&history.rank) {
                lines += &format!("time.sleep(1e6)  # here the job's rank stopped; its end: {}\n", history.end.state);
            }
            branches.entry(lines).or_default().push(history.rank);
        }
    }
    let import_time = if stopped.is_empty() { "" } else { "import time\n" };
    let mut branches: Vec<_> = branches.into_iter().filter(|(lines, _)| !lines.is_empty()).collect();
    branches.sort_by_key(|(_, ranks)| (ranks.len(), ranks[0]));

    let backend = if script.on_gloo { "\"gloo\"" } else { "\"nccl\" if torch.cuda.is_available() else \"gloo\"" };
    let eager = job.groups.values().any(|group| !group.runs_on_host() && group.init == Init::Eager);
    let device_id = if eager { ", device_id=device if backend == \"nccl\" else None" } else { "" };
    let (ranks, limits) = (job.ranks.len(), limits(job));
    write!(
        out,
        r#""""The collectives of a job, written by commtrace.{limits}

torchrun --nproc-per-node {ranks} THIS_FILE [gloo|nccl]
"""

import os
import sys
{import_time}
import torch
import torch.distributed as dist

rank, device = int(os.environ["RANK"]), torch.device("cpu")
backend = sys.argv[1] if sys.argv[1:] else {backend}
if backend == "nccl":
    if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():  # ranks on one GPU must pass for two hosts
        os.environ.update(NCCL_HOSTID=f"rank{{rank}}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
dist.init_process_group(backend{device_id})
assert dist.get_world_size() == {ranks}, "this script needs {ranks} ranks"
finish = dist.new_group(backend="gloo")
{groups}

def ones(count, dtype=torch.float32):
    return torch.ones(count, device=device).to(dtype)


def sync():
    if backend == "nccl":
        torch.cuda.synchronize()


print(f"rank {{rank}} started", flush=True)
"#
    )?;
    write_body(job.ranks.len(), &branches, &mut out)?;
    out.write_all(
        br#"sync()
dist.barrier(finish)
print(f"rank {rank} finished", flush=True)
dist.destroy_process_group()
"#,
    )
}

/// The ranks that did not finish, and that others wait for although nothing holds them.
fn stopped_ranks(job: &Job, all_blocked: &[Blocked]) -> BTreeSet<Rank> {
    let free = all_blocked.iter().flat_map(|blocked| &blocked.absent).filter(|absence| absence.held_by.is_empty());
    free.map(|absence| absence.rank).filter(|&rank| job.rank(rank).end.state != EndState::Finished).collect()
}

fn write_body(world: usize, branches: &[Branch], out: &mut impl Write) -> io::Result<()> {
    let covered = branches.iter().map(|(_, ranks)| ranks.len()).sum::<usize>() == world;

    for (index, (lines, ranks)) in branches.iter().enumerate() {
        let (keyword, is_rest) = (if index == 0 { "if" } else { "elif" }, covered && index + 1 == branches.len());
        let head = match ranks[..] {
            _ if is_rest && index == 0 => String::new(),
            _ if is_rest => "else:\n".to_owned(),
            [rank] => format!("{keyword} rank == {rank}:\n"),
            _ => format!("{keyword} rank in {}:\n", list(ranks)),
        };
        let indent = if is_rest && index == 0 { "" } else { "    " };
        out.write_all(head.as_bytes())?;
        lines
            .split_inclusive('\n')
            .flat_map(|line| [indent, line])
            .try_for_each(|part| out.write_all(part.as_bytes()))?;
    }
    Ok(())
}

/// What the script does otherwise than the job did.
fn limits(job: &Job) -> &'static str {
    let calls = || job.ranks.iter().flat_map(|history| history.calls.distinct().map(|(call, _)| call));
    let on_side_stream = |call: Call<'_>| call.issue().is_some_and(|issue| issue.stream.index() != 0);
    if calls().any(|call| call.is_in_graph() || call.lane().index() != 0 || on_side_stream(call)) {
        "\n\nThe job used graphs, threads or side streams. Here each rank makes its calls eagerly, in one order."
    } else {
        ""
    }
}

impl Script<'_> {
    /// Whether it is the group that `init_process_group` makes.
    fn is_default(&self, group: &Group) -> bool {
        let is_world = || group.ranks.iter().map(|rank| rank.index()).eq(0..self.job.ranks.len());
        group.pg_id == PgId(0) && group.runs_on_host() == self.on_gloo && is_world()
    }

    fn creation(&self, group: &Group) -> String {
        let backend = if group.runs_on_host() && !self.on_gloo { ", backend=\"gloo\"" } else { "" };
        if self.is_default(group) {
            format!("group{} = dist.group.WORLD", group.pg_id)
        } else {
            format!("group{} = dist.new_group({}{backend})", group.pg_id, list(&group.ranks))
        }
    }
}

fn list(numbers: &[impl ToString]) -> String {
    format!("[{}]", numbers.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
}

/// Text from a trace, as the end of a line. Whatever could end the comment or steer a terminal is escaped.
fn comment(text: &str) -> String {
    let mut comment = "  # ".to_owned();
    text.chars().for_each(|c| {
        if c == ' ' || c.is_ascii_graphic() { comment.push(c) } else { comment.extend(c.escape_default()) }
    });
    comment
}
