//! Tells the ranks whose deaths ended a job from those that were taken down after them.

use commtrace_model::History;
use commtrace_schemas::{End, EndState, Frame, Rank, Site};

use super::case::{Case, Spot};
use super::evidence::SECOND_NS;
use super::telling::{OF_A_CASUALTY, OF_A_LOST_PEER, OF_A_STOP, OF_EITHER, OF_HARDWARE, mentions};
use super::{FaultIn, Finding, Kind, words};

const SIGINT: i32 = 2;
pub(super) const SIGABRT: i32 = 6;
const SIGKILL: i32 = 9;
/// The signals with which people, launchers and schedulers ask a job to stop: HUP, INT, USR1, USR2 and TERM.
const STOP_SIGNALS: [i32; 5] = [1, SIGINT, 10, 12, 15];
/// Deaths this close are one event. A rank that vanishes is dated by its last heartbeat.
const SAME_EVENT_NS: u64 = 3 * SECOND_NS;
/// A launcher signals its ranks in one loop. A rank that is signalled this long before the rest was singled out.
const SIGNAL_LOOP_NS: u64 = SECOND_NS / 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    /// An exception, a fault or an exit of its own.
    Own,
    /// Killed outright.
    Vanished,
    /// Asked to stop.
    Stopped,
    /// Communication failed under it, or its library's watchdog gave up.
    Casualty,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Death {
    t_ns: u64,
    fate: Fate,
    rank: Rank,
}

/// Whether the rank was asked to stop.
pub(super) fn was_stopped(end: &End) -> bool {
    end.signal.is_some_and(|signal| STOP_SIGNALS.contains(&signal)) || by_keyboard(end)
}

fn by_keyboard(end: &End) -> bool {
    end.signal == Some(SIGINT) || end.exception.as_deref().is_some_and(|text| text.starts_with("KeyboardInterrupt"))
}

fn death(case: Case<'_>, history: &History, is_stuck: bool) -> Death {
    let (rank, end) = (history.rank, &history.end);
    let failed_ns = case.evidence.failure(rank).map(|call| history.call(call).returned_ns());
    let mentions = |words: &[&str]| mentions(end.exception.as_deref(), words);
    let fate = if by_keyboard(end) || (was_stopped(end) && mentions(&OF_A_STOP)) {
        Fate::Stopped
    } else if failed_creation(case, rank).is_some() && end.exception.as_deref().is_some_and(is_own_in_creation) {
        Fate::Own
    } else if failed_ns.is_some() || mentions(&OF_A_CASUALTY) {
        Fate::Casualty
    } else if end.exception.is_some() {
        Fate::Own
    } else if was_stopped(end) {
        Fate::Stopped
    } else if end.signal == Some(SIGABRT) && is_stuck {
        Fate::Casualty
    } else if end.signal == Some(SIGKILL) || (end.signal.is_none() && end.exit_code.is_none()) {
        Fate::Vanished
    } else {
        Fate::Own
    };
    Death { t_ns: failed_ns.flatten().or(history.end_ns).unwrap_or(0), fate, rank }
}

fn failed_creation(case: Case<'_>, rank: Rank) -> Option<Spot> {
    case.evidence.failure(rank).map(|call| (rank, call)).filter(|&spot| case.call(spot).new_group().is_some())
}

/// Whether an exception from a group's creation is the rank's own, and not for want of another rank.
pub(super) fn is_own_in_creation(exception: &str) -> bool {
    End::timeout_words(exception).next().is_none() && !mentions(Some(exception), &OF_A_LOST_PEER)
}

/// Whose fault it is that a rank raised an exception.
pub(super) fn fault_of(exception: &str) -> FaultIn {
    let mentions = |words: &[&str]| mentions(Some(exception), words);
    if mentions(&OF_HARDWARE) {
        FaultIn::Host
    } else if mentions(&OF_EITHER) || mentions(&OF_A_CASUALTY) || mentions(&OF_A_STOP) {
        FaultIn::Unknown
    } else {
        FaultIn::Code
    }
}

/// The ranks whose deaths were no consequence of anything else. There are none if the job was stopped as a whole.
///
/// `is_stuck` says whether a rank had long been waiting for others.
pub(super) fn victims(case: Case<'_>, is_stuck: impl Fn(Rank) -> bool) -> Vec<Rank> {
    let ranks = &case.job.ranks;
    let dead = ranks.iter().filter(|history| history.end.state == EndState::Died);
    let mut deaths: Vec<_> = dead.map(|history| death(case, history, is_stuck(history.rank))).collect();
    deaths.sort_unstable();
    let (Some(&first), Some(&last)) = (deaths.first(), deaths.last()) else { return Vec::new() };
    let with = |fate| deaths.iter().filter(move |death| death.fate == fate);
    let end = |death: &Death| &case.job.rank(death.rank).end;
    let soon_after = |death: &Death, other: &Death| death.t_ns <= other.t_ns.saturating_add(SAME_EVENT_NS);
    let survivors = ranks.iter().any(|history| matches!(history.end.state, EndState::Stalled | EndState::Running));

    let wordless = |death: &Death| {
        matches!(end(death), End { exception: None, exit_code: None, signal: None | Some(SIGKILL), .. })
    };
    if deaths.len() > 1 && !survivors && deaths.iter().all(wordless) && soon_after(&last, &first) {
        return Vec::new();
    }
    // A rank that vanishes well after others have died got the launcher's SIGKILL.
    let vanished = with(Fate::Vanished).filter(|death| soon_after(death, &first));
    let mut own: Vec<_> = with(Fate::Own).chain(vanished).collect();
    own.sort_unstable();
    if let Some(&earliest) = own.first() {
        return own.iter().filter(|death| soon_after(death, earliest)).map(|death| death.rank).collect();
    }
    if deaths.iter().any(|death| by_keyboard(end(death))) {
        return Vec::new();
    }
    if first.fate == Fate::Casualty {
        return if is_stuck(first.rank) { Vec::new() } else { vec![first.rank] };
    }
    let stopped: Vec<_> = with(Fate::Stopped).collect();
    if ranks.iter().any(|history| history.end.state == EndState::Stalled) {
        return stopped.iter().map(|death| death.rank).collect();
    }
    let alone = match stopped.get(1) {
        Some(second) => {
            second.t_ns > first.t_ns.saturating_add(SIGNAL_LOOP_NS) && !deaths.iter().any(|d| is_stuck(d.rank))
        }
        None => {
            let spared = |history: &History| history.end.state == EndState::Finished && !was_stopped(&history.end);
            with(Fate::Casualty).any(|death| end(death).exception.is_some()) || ranks.iter().any(spared)
        }
    };
    if alone { vec![first.rank] } else { Vec::new() }
}

/// `rank_died`. `victims` is not empty, and the earliest is first.
pub(super) fn finding(case: Case<'_>, victims: &[Rank]) -> Finding {
    let history = case.job.rank(victims[0]);
    let end = &history.end;
    let cause = match (&end.exception, end.signal, end.exit_code) {
        (Some(exception), ..) => format!("died of {}", exception.lines().next().unwrap_or_default()),
        (None, Some(signal), _) => format!("died of {}", words::signal(signal)),
        (None, None, Some(code)) => format!("exited with status {code}"),
        (None, None, None) => end.reason.as_ref().map_or("died".to_owned(), |reason| format!("died: {reason}")),
    };
    let traceback = Vec::from_iter(Frame::outside_runtime(&end.traceback));
    let last = case.last_issue(history.rank);
    let site = Site::of(&end.traceback);
    let place = match (&site, last) {
        (Some(site), _) => format!(" It was raised at {site}."),
        (None, Some(last)) => format!(" Its last op was {}.", case.what_and_where(last)),
        (None, None) => words::no_op(history),
    };
    let creating = failed_creation(case, history.rank).map(|spot| format!(" That was in {}.", case.what(spot)));
    let (cause, creating) = (cause.trim_end_matches('.'), creating.unwrap_or_default());
    let manner = |rank: Rank| {
        let end = &case.job.rank(rank).end;
        (words::ending(case.job.rank(rank)), Site::of(&end.traceback), end.exit_code)
    };
    let first = manner(history.rank);
    let (alike, unlike): (Vec<Rank>, Vec<Rank>) = victims[1..].iter().partition(|&&rank| manner(rank) == first);
    let is_everyone = alike.len() + 1 == case.job.ranks.len() && !alike.is_empty() && end.exception.is_some();
    let message = match is_everyone {
        true => format!("All ranks {cause}.{place}{creating} No rank is worse than another."),
        false if alike.is_empty() => format!("Rank {} {cause}.{place}{creating}", history.rank),
        false => format!("Rank {} {cause}.{place}{creating} So did {}.", history.rank, words::ranks(&alike)),
    };

    // A rank that was merely the first to go of those that communication failed under may be a victim too.
    let fate = death(case, history, false).fate;
    let mut finding = Finding::new(Kind::RankDied, victims.iter().copied(), message).proved_if(fate != Fate::Casualty);
    let fault = |rank: &Rank| match &case.job.rank(*rank).end {
        End { exception: Some(exception), .. } => fault_of(exception),
        End { signal: None, exit_code: Some(..128), .. } => FaultIn::Code,
        _ => FaultIn::Unknown,
    };
    finding.fault_in = match fault(&history.rank) {
        FaultIn::Unknown if is_everyone && fate == Fate::Own => FaultIn::Code,
        first if victims.iter().all(|rank| fault(rank) == first) => first,
        _ => FaultIn::Unknown,
    };
    if is_everyone {
        finding.advice = "Read any rank's log. The same on all ranks points to the code, its settings or its data.";
    }
    finding.details.extend(end.reason.clone().filter(|_| end.exception.is_some()));
    let at_once = |&rank: &Rank| format!("at the same time, rank {rank} {}", words::ending(case.job.rank(rank)));
    finding.details.extend(unlike.iter().take(4).map(at_once));
    finding.key = last.and_then(|last| case.key(last));
    finding.site = site.or_else(|| case.site(last?));
    finding.details.extend(words::stack("traceback", &traceback));
    let dead = case.job.ranks.iter().filter(|other| other.end.state == EndState::Died).map(|other| other.rank);
    let after: Vec<_> = dead.filter(|rank| finding.culprits.binary_search(rank).is_err()).collect();
    finding.details.extend((!after.is_empty()).then(|| format!("{} went down after that", words::ranks(&after))));
    finding
}
