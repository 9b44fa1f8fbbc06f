//! torch's Flight Recorder: the last ops of each rank with their states, as a pickle or as JSON.

mod batches;
mod entry;

use std::collections::BTreeMap;
use std::hash::Hash;

use commtrace_schemas::{Device, OpKind};
use entry::{Caller, Entry, RawFrame, Stack};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::capture::{Batch, Call, Capture, Listing, State, intern};
use crate::members::Members;
use crate::memo::Memo;
use crate::sources::json;
use crate::sources::pickle::Pickle;
use crate::sources::values::{Raw, Whole};
use crate::torch::facts::Facts;
use crate::torch::names::Role;

/// A dump's fields, but for its entries.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Header {
    version: Option<String>,
    #[serde(alias = "nccl_version")]
    comm_lib_version: String,
    /// By the group's name.
    pg_config: Option<BTreeMap<String, Config>>,
    /// By an id of the rank's own.
    pg_status: BTreeMap<String, Status>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    desc: Option<String>,
    ranks: String,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Status {
    last_enqueued_collective: Whole,
    last_completed_collective: Whole,
}

/// What an entry says beyond its calls.
struct Trail {
    /// The first of those.
    call: u32,
    /// Whether the dump leaves out the entry after it, as one of only the unfinished entries does.
    precedes_gap: bool,
}

/// What the entries with the same name, group and tensors have alike.
struct Template {
    facts: Facts,
    group: u32,
    /// The rank's own in the group, if it is a message's.
    position: Option<u32>,
    is_from_hook: bool,
    /// Empty until an entry has become a call.
    forms: Vec<u32>,
}

#[derive(Default)]
pub struct Reader {
    templates: Memo<Template>,
    /// By how a file gives the frames, and by what they are. `None` if they are malformed.
    written_stacks: Memo<Option<Stack>>,
    stacks: Memo<Stack>,
    trails: Vec<Trail>,
    /// The messages of a backend that marks no batches, by their places among the trails.
    callers: Vec<(usize, Caller)>,
    next_id: Option<u64>,
    /// For each hint, the rank's own id of the group, and how many ops of it the entries leave out.
    groups: FxHashMap<u32, (Option<u64>, Option<u64>)>,
    positions: FxHashMap<u32, u32>,
    has_completions: bool,
    has_batches: bool,
    is_from_hook: bool,
}

pub fn read_pickle(pickle: &Pickle, capture: &mut Capture) -> Option<()> {
    let (header, mut reader) = (Header::deserialize(pickle.root()).ok()?, Reader::default());
    let mut entries = pickle.root().field("entries").into_iter().flat_map(|entries| entries.items());
    let outcome = entries.try_for_each(|node| {
        let (entry, frames) = (Entry::<IgnoredAny>::deserialize(node).ok()?, node.field("frames"));
        let stack =
            reader.stack(frames, || frames.map_or(Some(Vec::new()), |it| Vec::deserialize(it).ok()), capture)?;
        reader.add(&entry, stack, capture);
        Some(())
    });
    capture.is_cut_off |= pickle.is_cut_off || outcome.is_none();
    reader.finish(header, capture)
}

impl Reader {
    /// `None` at a malformed entry. Ops meet by their places, so nothing after it is of use.
    pub fn add_json(&mut self, batch: &json::Batch, capture: &mut Capture) -> Option<()> {
        for (_, entry) in batch.parse(|item| serde_json::from_str::<Entry<'_, Raw<'_>>>(item).ok()) {
            let entry = entry?;
            let stack = self.stack(entry.frames, || entry.frames.parse(), capture)?;
            self.add(&entry, stack, capture);
        }
        Some(())
    }

    fn stack<'a>(
        &mut self,
        written: impl Hash,
        parse: impl FnOnce() -> Option<Vec<RawFrame<'a>>>,
        capture: &mut Capture,
    ) -> Option<Stack> {
        *self.written_stacks.get(written, || parse().map(|it| *self.stacks.get(&it, || Stack::new(&it, capture))))
    }

    fn add<F>(&mut self, entry: &Entry<'_, F>, stack: Stack, capture: &mut Capture) {
        let &mut Template { ref facts, group, position, is_from_hook, ref mut forms } =
            self.templates.get(entry.repeated(), || {
                let (facts, position) = entry.facts();
                capture.is_eager |= entry.is_eager();
                let (group, is_from_hook) = (intern(&mut capture.hints, facts.group.clone()), entry.is_from_hook());
                Template { facts, group, position, is_from_hook, forms: Vec::new() }
            });
        let (call, id) = (Call { group, stack: stack.place, ..entry.call(facts) }, entry.record_id.get::<u64>());
        match (self.next_id, self.trails.last_mut()) {
            (None, None) => capture.from_start = id == Some(0),
            (expected, last) if id != expected => {
                capture.from_start = false;
                last.into_iter().for_each(|last| last.precedes_gap = true);
            }
            _ => {}
        }
        self.next_id = id.map(|id| id + 1);
        self.positions.extend(position.map(|position| (call.group, position)));
        self.has_completions |= call.state == State::Done;
        self.is_from_hook |= is_from_hook;
        capture.counts_p2p_apart |= entry.counts_p2p_apart();
        // gloo before torch's own hook counts its sends and receives, and has no entries for them.
        let unlisted = entry.unlisted_ops().filter(|_| facts.group.runs_on_host());
        let earlier = self.groups.insert(call.group, (entry.pg_id.get(), unlisted)).and_then(|(_, unlisted)| unlisted);
        capture.hides_p2p |= unlisted > earlier.or(unlisted.filter(|_| !capture.from_start)).or(Some(0));

        let first = capture.calls.len() as u32;
        match facts.role {
            Role::Other => return,
            Role::Closing => {
                self.has_batches = true;
                if batches::close(capture, &call, entry.timing(facts)) {
                    return;
                }
            }
            _ => {}
        }
        let is_unmarked = is_from_hook && matches!(facts.role, Role::Op(OpKind::Send | OpKind::Recv));
        self.callers.extend(stack.caller.filter(|_| is_unmarked).map(|caller| (self.trails.len(), caller)));
        self.trails.push(Trail { call: first, precedes_gap: false });
        // An uneven all-gather or reduce-scatter has one entry for each root in turn.
        if let Role::Share(_) = facts.role {
            let earlier = capture.calls.iter().rev().take_while(|it| (it.group, it.seq) == (call.group, call.seq));
            let mut shares = facts.forms();
            shares[0].other = earlier.count().try_into().ok();
            *forms = capture.intern_forms(shares);
        } else if forms.is_empty() {
            *forms = capture.intern_forms(facts.forms());
        }
        capture.push(call, entry.timing(facts), forms);
    }

    /// `None` if this is no dump after all.
    pub fn finish(mut self, header: Header, capture: &mut Capture) -> Option<()> {
        if capture.calls.is_empty() && (header.version.is_none() || header.pg_config.is_none()) {
            return None;
        }
        let statuses: BTreeMap<u64, Status> =
            header.pg_status.iter().filter_map(|(id, status)| Some((id.parse().ok()?, *status))).collect();
        self.list_groups(header.pg_config.unwrap_or_default(), &statuses, capture);
        capture.from_start |= self.next_id.is_none() && statuses.is_empty() && !capture.is_cut_off;
        let is_idle = |group: u32| {
            let status = self.groups.get(&group).and_then(|&(id, _)| statuses.get(&id?));
            status.is_some_and(|it| it.last_completed_collective.0 == it.last_enqueued_collective.0)
        };
        let is_filtered = !self.has_completions && !capture.from_start;
        batches::close_the_rest(capture, &self.trails, |group| is_filtered && is_idle(group), self.has_batches);
        batches::join_unmarked(capture, &self.trails, &self.callers);
        self.settle_states(capture);

        let rank_at =
            |(&group, &position): (&u32, &u32)| capture.listing(&capture.hints[group as usize])?.members.get(position);
        capture.rank = self.positions.iter().find_map(rank_at);
        let backend = capture.hints.iter().filter(|hint| !hint.runs_on_host()).find_map(|hint| hint.backend.clone());
        if !header.comm_lib_version.is_empty() {
            capture.process.versions.insert(backend.clone().unwrap_or("nccl".to_owned()), header.comm_lib_version);
        }
        // The dump does not say what device it is.
        capture.device = backend.map(|_| Device { tracks_completion: true, ..Device::default() });
        Some(())
    }

    fn list_groups(&self, configs: BTreeMap<String, Config>, statuses: &BTreeMap<u64, Status>, capture: &mut Capture) {
        // gloo in torch 2.11 lists one group, without a name. It has ranks only if it is the default one.
        let nameless = configs.get("").and_then(|config| Members::parse(&config.ranks));
        capture.world_size = nameless.filter(|members| *members == Members::all(members.size())).map(|it| it.size());
        let mut configs: Vec<_> = configs.into_iter().filter(|(name, _)| !name.is_empty()).collect();
        configs.sort_by_key(|(name, _)| name.parse::<u64>().unwrap_or(u64::MAX));
        let id_of = |name: &String| {
            let hint = capture.hints.iter().position(|hint| hint.name.as_ref() == Some(name))?;
            self.groups.get(&(hint as u32))?.0
        };
        // Both are in the order of the groups' creation, which links them where no entry does.
        let in_order = || configs.iter().map(|(name, _)| name).zip(statuses);
        let are_linked = configs.len() == statuses.len()
            && in_order()
                .all(|(name, (&id, _))| name.parse::<u64>().is_ok() && id_of(name).is_none_or(|own| own == id));
        let last_issued: FxHashMap<_, _> = in_order()
            // The hook gives its own id for an op there, and not the op's number.
            .filter(|_| are_linked && !self.is_from_hook)
            .map(|(name, (_, it))| (name.clone(), it.last_enqueued_collective.get()))
            .collect();
        for (name, Config { desc, ranks }) in configs {
            let Some(members) = Members::parse(&ranks) else { continue };
            if (name == "0" || desc.as_deref() == Some("default_pg")) && members == Members::all(members.size()) {
                capture.world_size = Some(members.size());
            }
            let (last_issued, backends) = (last_issued.get(&name).copied().flatten(), Vec::new());
            capture.listings.push(Listing { name, description: desc, members, backends, handle: None, last_issued });
        }
    }

    /// Settles what "retired" means, and which ops cannot have held up those after them.
    fn settle_states(&mut self, capture: &mut Capture) {
        let (mut is_overtaken, mut is_followed) = (false, false);
        for at in (0..capture.calls.len()).rev() {
            let call = &capture.calls[at];
            let (hint, kind) = (&capture.hints[call.group as usize], capture.form(call).kind);
            let (on_host, on_nccl) = (hint.runs_on_host(), hint.backend.as_deref() == Some("nccl"));
            is_overtaken |= self.trails.pop_if(|trail| trail.call as usize >= at).is_some_and(|it| it.precedes_gap);
            let call = &mut capture.calls[at];
            // Where ops are seen to complete, one that is retired without that has failed or timed out. The hook
            // retires no such op, but rather those of which it will hear no more.
            if call.state == State::Retired && !self.is_from_hook && (self.has_completions || on_nccl) {
                call.state = State::Pending;
            }
            call.is_async = match call.state {
                State::Pending => is_overtaken || (on_host && is_followed),
                _ => kind.is_p2p(),
            };
            if call.batch != Batch::Next {
                (is_overtaken, is_followed) = (is_overtaken || call.state == State::Done, true);
            }
        }
    }
}
