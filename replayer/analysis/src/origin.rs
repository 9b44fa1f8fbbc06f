//! Follows wrong values back across ranks, to where they arose.
//!
//! A rank that first has them in an op's output has only been handed them, if some rank put them into that op. What is
//! left are the places at which a rank came by them alone, and the earliest of those is the origin.

use commtrace_model::{CallId, Clocks, Job, MatchedOp, OpValues, Participant, Plan};
use commtrace_schemas::{OpKey, Rank, Site};
use rustc_hash::FxHashSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub rank: Rank,
    pub what: What,
}

/// By places in the rank's `Values`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum What {
    Input(usize),
    Output(usize),
    Parameter { update: usize, tensor: usize },
}

impl Place {
    pub fn values(self, job: &Job) -> Option<&OpValues> {
        if let What::Input(at) | What::Output(at) = self.what { job.rank(self.rank).values.ops.get(at) } else { None }
    }

    pub fn participant(self, job: &Job) -> Option<Participant> {
        let values = self.values(job)?;
        Some(Participant { rank: self.rank, call: values.call, op: job.rank(self.rank).op_of(values) })
    }

    pub fn matched<'a>(self, job: &'a Job, plan: &'a Plan) -> Option<MatchedOp<'a>> {
        let own = self.participant(job)?;
        let mut all = plan.matched_ops_of(own.rank, job.rank(own.rank).call(own.call));
        all.find(|&(matched, position)| matched.participant(position) == Some(own)).map(|(matched, _)| matched)
    }

    /// Its op, or the last call before its update.
    pub fn call(self, job: &Job) -> CallId {
        let values = &job.rank(self.rank).values;
        match self.what {
            What::Input(at) | What::Output(at) => values.ops[at].call,
            What::Parameter { update, .. } => values.updates[update].last_call(),
        }
    }

    pub fn step(self, job: &Job) -> usize {
        job.rank(self.rank).step_of(self.call(job))
    }

    pub fn key(self, job: &Job) -> Option<OpKey> {
        job.rank(self.rank).call(self.values(job)?.call).key()
    }

    pub fn site(self, job: &Job) -> Option<&Site> {
        let history = job.rank(self.rank);
        let stack = match self.what {
            What::Parameter { update, .. } => history.values.updates[update].update.stack,
            _ => history.shape(self.participant(job)?.op).stack,
        };
        job.site(self.rank, stack)
    }

    /// `layers.0.weight`, or `parameter 3` for one without a name.
    pub fn parameter(self, job: &Job) -> Option<String> {
        let What::Parameter { update, tensor } = self.what else { return None };
        let parameter = &job.rank(self.rank).values.updates[update].parameters[tensor];
        Some(parameter.name.clone().unwrap_or_else(|| format!("parameter {}", parameter.index)))
    }
}

/// The places at which ranks came by wrong values alone, earliest first. `firsts` are where ranks first had them.
/// `first_of` gives the same for a rank that put wrong values into an op.
pub(crate) fn sources(
    job: &Job,
    plan: &Plan,
    mut firsts: Vec<Place>,
    first_of: impl Fn(Participant) -> Option<Place>,
) -> Vec<Place> {
    let (mut seen, mut sources) = (FxHashSet::from_iter(firsts.iter().copied()), Vec::new());
    let (mut asked, mut fed) = (FxHashSet::default(), FxHashSet::default());
    while let Some(place) = firsts.pop() {
        let matched = place.matched(job, plan).filter(|_| matches!(place.what, What::Output(_)));
        if let Some(matched) = matched.filter(|matched| asked.insert(matched.id)) {
            for earlier in matched.participants().filter_map(&first_of) {
                fed.insert(matched.id);
                firsts.extend(seen.insert(earlier).then_some(earlier));
            }
        }
        sources.extend(matched.is_none_or(|matched| !fed.contains(&matched.id)).then_some(place));
    }
    let clocks = (sources.len() > 1).then(|| Clocks::new(job, &plan.matched_ops));
    sources.sort_by_cached_key(|place| {
        let t_ns = job.rank(place.rank).calls.get(place.call(job)).and_then(|call| call.t_ns());
        let t_ns = clocks.as_ref().zip(t_ns).map(|(clocks, t_ns)| clocks.aligned(place.rank, t_ns));
        (place.step(job), matches!(place.what, What::Parameter { .. }), t_ns, place.call(job), place.rank)
    });
    sources
}

/// The first source, with those on other ranks at the same line of the same step, or at the same op, by rank. Then the rest.
pub(crate) fn split_first(job: &Job, plan: &Plan, sources: Vec<Place>) -> (Vec<Place>, Vec<Place>) {
    let Some(&first) = sources.first() else { return Default::default() };
    let op = |place: Place| place.matched(job, plan).map(|matched| matched.id);
    let line = |place: Place| (place.step(job), place.site(job).map(|site| &site.line));
    let (first_op, mut ranks) = (op(first), FxHashSet::default());
    let (mut firsts, rest): (Vec<_>, _) = sources.into_iter().partition(|&place| {
        std::mem::discriminant(&place.what) == std::mem::discriminant(&first.what)
            && (line(place) == line(first) || (first_op.is_some() && op(place) == first_op))
            && ranks.insert(place.rank)
    });
    firsts.sort_by_key(|place| place.rank);
    (firsts, rest)
}
