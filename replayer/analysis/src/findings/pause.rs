//! A pause is no hang. In a live job, ranks that only wait for a busy one are `waiting`, until the hang timeout.

use std::collections::BTreeMap;

use commtrace_model::{Blocked, History, Return};
use commtrace_schemas::{EndState, Origin, PgId, Rank, Site};

use super::case::{Case, Spot};
use super::evidence::SECOND_NS;
use super::waits::{Waits, waiting as waiters};
use super::{Finding, Kind, idle, stalls, words};

/// A job that was killed with all its ranks quiet for this long had hung, whatever its timeout.
const QUIET_NS: u64 = 10 * SECOND_NS;

/// How long a job's waits may last.
#[derive(Clone, Copy)]
pub(super) struct Patience<'a> {
    pub case: Case<'a>,
    /// What the user says now, which counts before what the trace says.
    pub hang_timeout_ns: Option<u64>,
}

impl Patience<'_> {
    /// By default it ends before the group's own timeout does, so that there is a diagnosis before the library aborts.
    fn limit_ns(self, rank: Rank, pg_id: PgId) -> Option<u64> {
        let of_group = || Some(self.case.job.groups.get(&pg_id)?.timeout_ns? / 5 * 4);
        self.hang_timeout_ns.or(self.case.job.rank(rank).process.hang_timeout_ns).or_else(of_group)
    }

    /// For what the rank does outside any op.
    fn own_limit_ns(self, rank: Rank) -> Option<u64> {
        self.limit_ns(rank, self.case.job.groups_of(rank).next()?)
    }

    /// Whether the trace is of a recorder that tells timeouts, and whether ranks are at work.
    pub fn is_known(self) -> bool {
        let job = self.case.job;
        job.run.origin == Origin::Recorded
            && (self.hang_timeout_ns.is_some()
                || job.groups.values().any(|group| group.timeout_ns.is_some())
                || job.ranks.iter().any(|history| history.process.hang_timeout_ns.is_some()))
    }

    fn is_live(self) -> bool {
        let states = || self.case.job.ranks.iter().map(|history| history.end.state);
        states().any(|state| matches!(state, EndState::Running | EndState::Stalled))
            && states().all(|state| state != EndState::Died)
    }

    /// Whether the job is alive, and nothing in it has lasted for too long.
    pub fn is_pause(self) -> bool {
        let is_overdue = |history: &History| {
            self.waited_in(history).any(|(spot, pg_id)| {
                let age_ns = self.case.evidence.age_ns(spot.0, spot.1);
                age_ns.zip(self.limit_ns(spot.0, pg_id)).is_none_or(|(age_ns, limit_ns)| age_ns >= limit_ns)
            })
        };
        self.is_known() && self.is_live() && !self.case.job.ranks.iter().any(is_overdue) && self.quiet_ns().is_none()
    }

    /// The calls that hold a rank's work up.
    fn waited_in(self, history: &History) -> impl Iterator<Item = (Spot, PgId)> {
        self.case.evidence.unfinished(history.rank).iter().filter_map(move |&id| {
            let call = history.call(id);
            let pg_id = call.pg_id()?;
            let is_needed =
                call.returned() == Return::Open || call.is_waited_for() || call.issue().is_none_or(|it| !it.is_async);
            let is_idle = history.is_in_background(call) || self.case.job.groups.get(&pg_id).is_some_and(|it| it.idle);
            (is_needed && !is_idle && !self.case.evidence.is_idle(history.rank, id))
                .then_some(((history.rank, id), pg_id))
        })
    }

    /// For how long no rank has made a call, used the CPU or done I/O, if that is too long. Some may wait for work,
    /// if the others would say so too if they did.
    pub fn quiet_ns(self) -> Option<u64> {
        let (is_live, ranks) = (self.is_live(), &self.case.job.ranks);
        let has_idlers = ranks.iter().any(|history| history.idle.since_ns().is_some());
        if idle::is_everybody(self.case) {
            return None;
        }
        let quiet_ns = |history: &History| {
            let (quiet_ns, limit_ns) = (history.idle_ns().or(history.end.quiet_ns)?, self.own_limit_ns(history.rank)?);
            let is_unusual = || !is_live && quiet_ns >= QUIET_NS && quiet_ns / 2 > history.longest_gap_ns();
            ((quiet_ns >= limit_ns || is_unusual()) && (!has_idlers || history.idle.is_marked())).then_some(quiet_ns)
        };
        let unfinished = self.case.job.ranks.iter().filter(|history| history.end.state != EndState::Finished);
        unfinished.map(quiet_ns).min()?
    }
}

/// `chain` has the calls in which ranks wait, and `roots` the ranks that they wait for in the end.
pub(super) fn waiting(
    patience: Patience<'_>,
    waits: &Waits<'_>,
    chain: &[&Blocked],
    roots: &BTreeMap<Rank, &Blocked>,
) -> Option<Finding> {
    let case = patience.case;
    let spots = chain.iter().filter(|it| !super::threads::is_aside(case, it)).flat_map(|it| waiters(it));
    let spots = Vec::from_iter(spots.filter(|&(rank, call)| !case.evidence.is_idle(rank, call)));
    let age_ns = |&(rank, call): &Spot| case.evidence.age_ns(rank, call);
    let (longest, (&busy, _)) = (*spots.iter().max_by_key(|spot| age_ns(spot))?, roots.first_key_value()?);
    let (awaited, frames) = (Vec::from_iter(roots.keys().copied()), stalls::standing(case.job.rank(busy)));
    let site = Site::of(frames.iter().copied());
    let place = match (&site, case.last_issue(busy)) {
        (Some(site), _) => format!("Rank {busy} is at {site}."),
        (None, Some(last)) => format!("Rank {busy}'s last op was {}.", case.what_and_where(last)),
        (None, None) => format!("Rank {busy} has issued no op."),
    };
    let place = idle::doing(case.job.rank(busy)).map_or(place, |doing| format!("Rank {busy} {doing}."));
    let pg_id = case.call(longest).pg_id()?;
    let limit =
        patience.limit_ns(longest.0, pg_id).map(|ns| format!(" That is a hang only after {}.", words::duration(ns)));
    let message = format!(
        "{} {} been waiting for {} for {}. {place}{}",
        words::capital(words::ranks_at(&spots)),
        if spots.iter().all(|spot| spot.0 == longest.0) { "has" } else { "have" },
        words::ranks(&awaited),
        words::duration(age_ns(&longest)?),
        limit.unwrap_or_default(),
    );
    let details = words::stack("stack", &frames).into_iter().chain(waits.describe_all(chain)).collect();
    Some(Finding { key: case.key(longest), site, details, ..Finding::new(Kind::Waiting, awaited, message) })
}
