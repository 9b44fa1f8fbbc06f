//! What becomes of each field of each record. No pattern here has a `..`, so a new field does not compile until it is
//! decided about.

use std::collections::BTreeMap;

use commtrace_model::tuning;
use commtrace_schemas::*;

use super::aliases::Aliases;
use super::{frames, public, texts};

/// The setting in which a replay on `torch` names its library.
const TORCH_BACKEND: &str = "COMMTRACE_TORCH_BACKEND";

/// Builds a record again from all its fields. Those that are `kept` must be `Copy`, which no text is.
macro_rules! rebuilt {
    ($type:ident from $record:expr; kept: $($kept:ident)*; $($field:ident: $new:expr,)*) => {{
        let $type { $($kept,)* $($field,)* } = $record;
        $type { $($kept: textless($kept),)* $($field: $new,)* }
    }};
}

fn textless<T: Copy>(value: T) -> T {
    value
}

fn numbers<T: Copy>(values: Vec<T>) -> Vec<T> {
    values
}

fn dropped<T: Default>(_: T) -> T {
    T::default()
}

fn platform(aliases: &Aliases, name: String) -> String {
    aliases.unless(public::is_platform, "other", name)
}

pub(super) fn any(aliases: &Aliases, record: Record) -> Option<Record> {
    Some(match record {
        Record::Run(it) => run(aliases, it).into(),
        Record::Group(it) => group(aliases, it).into(),
        Record::Process(it) => process(aliases, it).into(),
        Record::Device(it) => device(aliases, it).into(),
        Record::Stack(it) => rebuilt!(Stack from it; kept: id; frames: frames::all(aliases, frames),).into(),
        Record::Thread(it) => thread(aliases, it).into(),
        Record::Stream(it) => rebuilt!(Stream from it; kept: id priority;).into(),
        Record::Note(it) => rebuilt!(Note from it; kept:; text: texts::remark(aliases, text),).into(),
        Record::Op(it) => op(aliases, it).into(),
        Record::Wait(it) => rebuilt!(Wait from it; kept: key blocks stack stream thread member graph by_future;).into(),
        Record::Return(it) => rebuilt!(Return from it; kept: thread failed;).into(),
        Record::Step(it) => {
            rebuilt!(Step from it; kept: source thread stream same_step phase graph_mode tokens;).into()
        }
        Record::NewGroup(it) => rebuilt!(NewGroup from it; kept: pg_id stack thread;).into(),
        Record::DestroyGroup(it) => rebuilt!(DestroyGroup from it; kept: pg_id stack thread;).into(),
        Record::GraphCapture(it) => rebuilt!(GraphCapture from it; kept: graph stream stack thread;).into(),
        Record::GraphLaunch(it) => rebuilt!(GraphLaunch from it; kept: graph stack stream thread;).into(),
        Record::EventRecord(it) => rebuilt!(EventRecord from it; kept: event stream thread graph;).into(),
        Record::StreamWait(it) => rebuilt!(StreamWait from it; kept: event stream thread graph;).into(),
        Record::HostSync(it) => rebuilt!(HostSync from it; kept: stack stream thread event;).into(),
        Record::Compute(it) => rebuilt!(Compute from it; kept: duration_ns stream thread;).into(),
        Record::Done(it) => done(aliases, it).into(),
        Record::Waited(it) => rebuilt!(Waited from it; kept: key stalled_ns reached_ns;).into(),
        Record::Source(it) => rebuilt!(Source from it; kept: key peer member graph is_send tag;).into(),
        Record::Communicator(it) => rebuilt!(Communicator from it; kept: pg_id duration_ns memory_bytes peer;).into(),
        Record::Clock(it) => rebuilt!(Clock from it; kept: offset_ns error_ns;).into(),
        Record::Counts(it) => counts(it).into(),
        Record::Stall(it) => stall(aliases, it).into(),
        Record::Lost(it) => rebuilt!(Lost from it; kept:; reason: texts::remark(aliases, reason),).into(),
        Record::End(it) => end(aliases, it).into(),
        Record::Handling(it) => handling(aliases, it).into(),
        Record::HostSpan(it) => {
            rebuilt!(HostSpan from it; kept: kind start_ns duration_ns thread; frames: frames::all(aliases, frames),)
                .into()
        }
        Record::GpuClocks(it) => {
            rebuilt!(GpuClocks from it; kept: sm_mhz max_sm_mhz memory_mhz celsius; throttle: numbers(throttle),).into()
        }
        Record::Links(it) => links(aliases, it).into(),
        Record::Health(it) => health(aliases, it).into(),
        Record::Reached(it) => rebuilt!(Reached from it; kept: call_ns lag_ns passed;).into(),
        // The hash of a small tensor gives its values away.
        Record::Data(_) | Record::Update(_) | Record::Parameters(_) => return None,
    })
}

fn communicator(aliases: &Aliases, id: String) -> String {
    format!("{:x}", aliases.number("communicator", &id))
}

fn links(aliases: &Aliases, links: Links) -> Links {
    let flow = |it| rebuilt!(Flow from it; kept: from to is_send bytes busy_ns posted done held channel;);
    rebuilt!(Links from links; kept: seat is_still;
        comm_id: communicator(aliases, comm_id),
        flows: flows.into_iter().map(flow).collect(),
    )
}

fn health(aliases: &Aliases, health: Health) -> Health {
    let nic = |it| rebuilt!(Nic from it; kept: is_down errors mbit_per_s; name: aliases.of("nic", &name),);
    rebuilt!(Health from health; kept: ecc_errors queued_ns;
        nics: nics.into_iter().map(nic).collect(),
        xids: numbers(xids),
    )
}

pub(super) fn run(aliases: &Aliases, run: Run) -> Run {
    let option = |(name, value)| {
        (
            aliases.unless(public::is_replay_option, "option", name),
            aliases.unless(public::is_replay_value, "value", value),
        )
    };
    rebuilt! { Run from run;
        kept: world_size origin started_ns attempt thinned ops_skipped fell_back warm_up_steps crowded_ranks;
        world: aliases.of("world", &world),
        tool_version: public::release(&tool_version),
        job_id: dropped(job_id),
        labels: dropped(labels),
        replay_backend: replay_backend.map(|name| platform(aliases, name)),
        failure: failure.map(|text| texts::remark(aliases, text)),
        replay_options: replay_options.into_iter().map(option).collect(),
        imported_from: imported_from.map(|name| platform(aliases, name)),
    }
}

pub(super) fn group(aliases: &Aliases, group: Group) -> Group {
    let is_tuning = |(name, value): &(String, String)| public::is_group_option(name) && value.parse::<i32>().is_ok();
    rebuilt! { Group from group;
        kept: pg_id init parent high_priority idle guessed pairs nccl2 timeout_ns registered;
        ranks: numbers(ranks),
        name: name.map(|name| aliases.unless(public::is_group, "name", name)),
        backend: backend.map(|name| platform(aliases, name)),
        description: description.map(|text| texts::description(aliases, text)),
        options: options.into_iter().filter(is_tuning).collect(),
        comm_id: comm_id.map(|id| communicator(aliases, id)),
        seat: seat.map(|seat| rebuilt!(Seat from seat; kept: rank size used;)),
    }
}

fn process(aliases: &Aliases, process: Process) -> Process {
    let release =
        |(name, version): (String, String)| public::is_version_of(&name).then(|| (name, public::release(&version)));
    rebuilt! { Process from process;
        kept: hang_timeout_ns;
        host: host.map(|name| aliases.of("host", &name)),
        pid: pid.map(|pid| aliases.number("pid", &pid.to_string()) as u32),
        hook: hook.map(|name| platform(aliases, name)),
        versions: versions.into_inner().into_iter().filter_map(release).collect(),
        settings: tuning_of(settings.into_inner()).into(),
        library: dropped(library),
        unseen: numbers(unseen),
    }
}

/// The settings that a replay applies, and torch's switches, which bear on what its calls mean.
fn tuning_of(mut settings: BTreeMap<String, String>) -> BTreeMap<String, String> {
    let library = settings.remove_entry(TORCH_BACKEND).filter(|(_, name)| public::is_platform(name));
    let tuning = tuning::of(&settings).into_iter().filter(|(_, value)| public::is_tuning(value));
    settings.retain(|name, value| name.starts_with("TORCH_") && variables::is_known(name) && public::is_switch(value));
    tuning.chain(settings).chain(library).collect()
}

fn device(aliases: &Aliases, device: Device) -> Device {
    rebuilt! { Device from device;
        kept: index tracks_completion;
        kind: platform(aliases, kind),
        name: name.map(|name| aliases.unless(public::is_model, "model", name)),
        uuid: uuid.map(|uuid| aliases.of("gpu", &uuid)),
    }
}

fn thread(aliases: &Aliases, thread: Thread) -> Thread {
    rebuilt! { Thread from thread;
        kept: id caller background;
        name: thread_name(aliases, name),
        idles_on: idles_on.map(|name| aliases.unless(public::is_queue, "queue", name)),
    }
}

fn thread_name(aliases: &Aliases, name: Option<String>) -> Option<String> {
    name.map(|name| aliases.unless(public::is_thread, "thread", name))
}

fn op(aliases: &Aliases, op: Op) -> Op {
    rebuilt! { Op from op;
        kept: key kind dtype in_count out_count is_async stack in_addr in_place stream thread out_addr reduce_op peer
            member root tag graph same_call scattered like;
        in_splits: numbers(in_splits),
        out_splits: numbers(out_splits),
        dims: numbers(dims),
        name: name.map(|name| aliases.unless(public::is_op, "op", name)),
    }
}

fn done(aliases: &Aliases, done: Done) -> Done {
    rebuilt! { Done from done;
        kept: key done_ns duration_ns launch member queued_ns;
        algorithm: algorithm.map(|name| aliases.unless(public::is_tuning, "other", name)),
        protocol: protocol.map(|name| aliases.unless(public::is_tuning, "other", name)),
    }
}

fn counts(counts: Counts) -> Counts {
    let channel = |it| rebuilt!(ChannelCounts from it; kept: peer sent received tag sent_digest received_digest;);
    // A digest has the names of custom ops in it, which a guess could be tested against.
    let group = |GroupCounts { pg_id, collectives, channels, digest: _, balance: _ }| GroupCounts {
        pg_id,
        collectives,
        channels: channels.into_iter().map(channel).collect(),
        digest: 0,
        balance: None,
    };
    rebuilt!(Counts from counts; kept: steps launches longest_gap_ns; groups: groups.into_iter().map(group).collect(),)
}

fn stall(aliases: &Aliases, stall: Stall) -> Stall {
    let stack = |it| rebuilt!(ThreadStack from it; kept: thread; frames: frames::all(aliases, frames), name: thread_name(aliases, name),);
    rebuilt!(Stall from stall; kept: since_ns early; threads: threads.into_inner().into_iter().map(stack).collect(),)
}

fn handling(aliases: &Aliases, handling: Handling) -> Handling {
    rebuilt! { Handling from handling;
        kept: thread ended;
        exception: exception.map(|text| texts::exception(aliases, text)),
        traceback: frames::all(aliases, traceback),
    }
}

fn end(aliases: &Aliases, end: End) -> End {
    rebuilt! { End from end;
        kept: state signal exit_code heartbeat_ns quiet_ns idle_ns;
        exception: exception.map(|text| texts::exception(aliases, text)),
        traceback: frames::all(aliases, traceback),
        reason: reason.map(|text| texts::remark(aliases, text)),
    }
}
