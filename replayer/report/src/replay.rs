//! The text of `replay`.

pub mod find_slow;

use commtrace_analysis::conditions::{Difference, SharedAs};
use commtrace_analysis::replay::{CustomOp, Report, Simulated, Status, Stuck};
use commtrace_model::StandIn;

use crate::units::{count, ms, seconds, step_source, step_time};
use crate::{bandwidth, plain, ranks, start_up};

pub fn text(report: &Report) -> String {
    let mut lines = vec![hardware(report)];
    lines.extend(
        report
            .nccl_version
            .iter()
            .zip(&report.nccl_library)
            .map(|(version, path)| format!("NCCL {version} from {path}")),
    );
    lines.extend(report.differences.iter().map(difference));
    lines.extend(report.custom_ops.iter().map(|op| custom_op(op, &report.backend)));
    lines.extend(times(report));
    lines.extend(report.simulation.iter().filter(|_| report.status == Status::Completed).flat_map(simulation));
    lines.push(outcome(report));
    lines.extend(report.stuck.iter().map(stuck));
    let ops = (report.ops_replayed > 0).then(|| bandwidth::text(&report.op_table));
    // The `cpu` backend has no communicators to speak of.
    let start_up = start_up::text(&report.start_up, &report.recorded_start_up).filter(|_| report.gpus > 0);
    let tables = [ops, start_up].into_iter().flatten().map(|table| table + "\n").collect();
    lines.iter().fold(tables, |text: String, line| text + &plain(line) + "\n")
}

fn difference(Difference { what, recorded, replayed }: &Difference) -> String {
    let [recorded, replayed] = [recorded, replayed].map(|value| value.as_deref().unwrap_or("not set"));
    format!("{what}: {replayed} here, {recorded} in the job")
}

fn custom_op(CustomOp { stand_in: StandIn { name, like, .. }, function }: &CustomOp, backend: &str) -> String {
    if let Some(function) = function {
        return format!("custom op {name} ran as {function}, with the buffers of its {like}");
    }
    let library = if backend == "nccl" { "NCCL's " } else { "" };
    format!("custom op {name} ran as {library}{like}, not as the library's own kernel")
}

fn hardware(report: &Report) -> String {
    let (ranks, models) = (count(report.world_size as usize, "rank"), report.hardware.join(", "));
    if let Some(Simulated { transfers, bandwidth_scale, .. }) = &report.simulation {
        let hosts = if report.hosts > 1 { format!(" on {} nodes", report.hosts) } else { String::new() };
        let scale =
            if *bandwidth_scale == 1.0 { String::new() } else { format!(" at {bandwidth_scale} times the bandwidth") };
        return format!("sim: {ranks}{hosts}, with the {transfers}'s transfer times{scale}; nothing was run");
    }
    let caveat = "; these times are not a cluster's";
    let hosts = if report.hosts > 1 { format!(" in {} hosts", report.hosts) } else { String::new() };
    let torch = report.torch_version.as_ref().zip(report.torch_backend.as_ref());
    let backend = torch.map_or(report.backend.clone(), |(version, library)| format!("torch {version} with {library}"));
    let gpus = report.gpus;
    let how = match report.share_gpu {
        None if gpus == 0 && models.is_empty() => return format!("{backend}: {ranks}{caveat}"),
        None if gpus == 0 => return format!("{backend}: {ranks} on {models}{caveat}"),
        None => return format!("{backend}: {ranks} on {gpus} × {models}{hosts}"),
        Some(SharedAs::Processes) => "processes".to_owned(),
        Some(SharedAs::Threads) if report.processes == gpus => "threads".to_owned(),
        Some(SharedAs::Threads) => format!("threads of {} processes, which take turns", report.processes),
    };
    format!("{backend}: {ranks} sharing {gpus} × {models}{hosts} as {how}{caveat}")
}

fn times(report: &Report) -> Vec<String> {
    let Some(wall) = report.wall_s.filter(|_| report.status == Status::Completed) else { return Vec::new() };
    let mut lines = vec![format!("{} after {} of start-up", seconds(wall), seconds(report.start_up_s))];
    let Some(time) = step_time(report.step_time) else { return lines };
    let gaps = if report.pace == "none" { " without compute" } else { "" };
    let source = report.step_source.map(|source| format!(", {},", step_source(source, report.recorded_origin)));
    lines.push(format!("a step{} took {time}{gaps}", source.unwrap_or_default()));
    let means = report.step_time.mean_step_ms.zip(report.recorded_step_time.mean_step_ms.filter(|&ms| ms > 0.0));
    if let Some(((here, recorded), time)) = means.zip(step_time(report.recorded_step_time)) {
        lines.push(format!("  and {time} in the job ({:+.1}%)", (here / recorded - 1.0) * 100.0));
    }
    for here in &report.step_kinds {
        let recorded = report.recorded_step_kinds.iter().find(|it| it.kind == here.kind);
        let means = here.step_time.mean_step_ms.zip(recorded.and_then(|it| it.step_time.mean_step_ms));
        lines.extend(means.filter(|&(_, recorded)| recorded > 0.0).map(|(mean, recorded)| {
            let change = (mean / recorded - 1.0) * 100.0;
            format!("  {}: {} on average, and {} in the job ({change:+.1}%)", here.kind, ms(mean), ms(recorded))
        }));
    }
    lines
}

fn simulation(simulated: &Simulated) -> impl Iterator<Item = String> {
    let step = simulated
        .mean_step_range_ms
        .map(|[low, high]| format!("likely range of the mean step: {} to {}", ms(low), ms(high)));
    let wall =
        || simulated.wall_range_s.map(|[low, high]| format!("likely range: {} to {}", seconds(low), seconds(high)));
    step.or_else(wall).into_iter().chain(simulated.extrapolations.iter().map(|text| format!("extrapolated: {text}")))
}

fn outcome(report: &Report) -> String {
    let mut counts = format!(
        "{} ops replayed, {} skipped, {} waits matched",
        report.ops_replayed, report.ops_skipped, report.waits_matched
    );
    if report.waits_unmatched > 0 {
        counts += &format!(", {} unmatched", report.waits_unmatched);
    }
    let error = report.error.as_deref().unwrap_or_default();
    match report.status {
        Status::Completed if report.verified => format!("completed: {counts}, every output verified"),
        Status::Completed => format!("completed: {counts}"),
        Status::Hung => format!("HUNG after {counts}"),
        Status::WrongData => format!("WRONG DATA: {error}"),
        Status::Failed => format!("FAILED after {counts}: {error}"),
    }
}

fn stuck(stuck: &Stuck) -> String {
    let who = if stuck.ranks.len() == 1 {
        format!("rank {} is", stuck.ranks[0])
    } else {
        format!("ranks {} are", ranks(&stuck.ranks))
    };
    let what = stuck
        .kind
        .zip(stuck.key)
        .map_or_else(|| format!("creating group {}", stuck.pg_id), |(kind, key)| format!("in {kind} {key}"));
    format!("  {who} stuck {what}{}", stuck.site.as_ref().map_or_else(String::new, |site| format!(" at {site}")))
}
