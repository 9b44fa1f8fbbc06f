//! Which of a rank's marks end steps.
//!
//! An optimizer may step several times in a step, as once for each parameter group. The recorder sees backward passes,
//! and says in each mark whether it belongs to the step of the one before. A profile or an older trace does not say.
//! There the marks of a step show as a burst: the same number in each step, with little compute between them and much
//! before them.

/// Longer bursts are not looked for.
const MOST_MARKS: usize = 64;
/// Less than this is no forward and backward pass.
const LEAST_COMPUTE_NS: u64 = 2_000_000;

/// A mark of the rank's best source, with what lies between it and the one before.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    /// Whether it belongs to the step of the mark before, if that is known.
    pub same_step: Option<bool>,
    /// The host's time outside calls.
    pub compute_ns: Option<u64>,
    /// How many ops there are that may hand out parameters.
    pub gathers: usize,
    /// Whether there is any other op, or a graph launch.
    pub has_other_ops: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepEnd {
    /// The index of the step's last mark.
    pub mark: usize,
    /// How many gathers came between its last two marks. Those that the last is followed by too are part of the step.
    pub gathers: usize,
}

/// The ends of the steps, and how many of the marks that the trace's writer counted as steps make one.
pub fn step_ends(marks: &[Mark]) -> (Vec<StepEnd>, usize) {
    // Records that begin within a burst count its step as over.
    let counted: Vec<_> = (0..marks.len()).filter(|&at| marks[at].same_step != Some(true)).collect();
    let Burst { length, phase } = find_burst(&Vec::from_iter(counted.iter().map(|&at| marks[at])));
    let mut starts =
        (0..).zip(&counted).filter(|&(at, _)| at == 0 || at % length == phase).map(|(_, &it)| it).peekable();
    let mut ends = Vec::new();
    while let Some(first) = starts.next() {
        let mark = starts.peek().map_or(marks.len(), |&next| next) - 1;
        let only_gathers = mark > first && !marks[mark].has_other_ops;
        ends.push(StepEnd { mark, gathers: if only_gathers { marks[mark].gathers } else { 0 } });
    }
    (ends, length)
}

/// A step begins with each mark whose index leaves `phase` when divided by `length`.
struct Burst {
    length: usize,
    phase: usize,
}

/// The longest burst that three in four of the steps bear out, and at least two.
fn find_burst(marks: &[Mark]) -> Burst {
    let mut fits = Vec::<Vec<usize>>::new();
    for first in 0..marks.len() {
        for length in burst_lengths(&marks[first..]) {
            fits.resize(fits.len().max(length + 1), Vec::new());
            fits[length].resize(length, 0);
            fits[length][first % length] += 1;
        }
    }
    let mut bursts = (2..fits.len()).rev().flat_map(|length| (0..length).map(move |phase| Burst { length, phase }));
    let holds = |&Burst { length, phase }: &Burst| {
        fits[length].get(phase).is_some_and(|&fits| fits >= 2 && 4 * fits >= 3 * ((marks.len() - phase) / length))
    };
    bursts.find(holds).unwrap_or(Burst { length: 1, phase: 0 })
}

/// The lengths, from 2, that a burst could have which begins with the first of `marks`.
fn burst_lengths(marks: &[Mark]) -> impl Iterator<Item = usize> {
    let before_ns = marks[0].compute_ns.unwrap_or(0);
    let mut within_ns = 0u64;
    let joins = move |mark: &&Mark| {
        let Some(compute_ns) = mark.compute_ns.filter(|_| mark.same_step.is_none()) else { return false };
        within_ns = within_ns.saturating_add(compute_ns);
        // A reduction speaks for a backward pass, unless there was plainly no time for one.
        if mark.has_other_ops {
            compute_ns < LEAST_COMPUTE_NS && before_ns > LEAST_COMPUTE_NS && within_ns < before_ns / 10
        } else {
            within_ns < before_ns / 2
        }
    };
    (2..=MOST_MARKS).zip(marks[1..].iter().take_while(joins)).map(|(length, _)| length)
}

#[cfg(test)]
mod tests {
    use super::{Mark, StepEnd, step_ends};

    /// A mark after this many microseconds of compute.
    fn quiet(us: u64) -> Mark {
        Mark { compute_ns: Some(us * 1000), ..Mark::default() }
    }

    fn reduced(us: u64) -> Mark {
        Mark { has_other_ops: true, ..quiet(us) }
    }

    /// Ten rounds of `marks`, of which the first begins with a long start-up.
    fn job(marks: &[Mark]) -> Vec<Mark> {
        let mut marks = marks.repeat(10);
        marks[0].compute_ns = Some(20_000_000_000);
        marks
    }

    fn steps(marks: &[Mark]) -> usize {
        step_ends(marks).0.len()
    }

    #[test]
    fn parameter_groups_are_one_step_that_ends_with_the_last_and_its_gather() {
        let gathered = Mark { gathers: 1, ..quiet(300) };
        let (ends, length) = step_ends(&job(&[reduced(100_000), gathered, gathered]));
        assert_eq!((ends.len(), ends[1], length), (10, StepEnd { mark: 5, gathers: 1 }, 3));
    }

    #[test]
    fn a_slow_optimizer_and_a_norm_for_each_group_begin_no_step() {
        assert_eq!(steps(&job(&[reduced(100_000), quiet(40_000)])), 10);
        assert_eq!(steps(&job(&[reduced(100_000), reduced(200), reduced(200)])), 10);
    }

    #[test]
    fn a_pause_between_two_groups_begins_no_step() {
        let mut marks = job(&[reduced(100_000), quiet(200)]);
        marks[7] = quiet(300_000);
        assert_eq!(steps(&marks), 10);
    }

    #[test]
    fn local_steps_without_ops_are_kept() {
        assert_eq!(steps(&job(&[reduced(12_000), quiet(10_000)])), 20);
        assert_eq!(steps(&job(&[reduced(12_000), quiet(90), quiet(10_000), quiet(90)])), 20);
    }

    #[test]
    fn a_regular_checkpoint_joins_no_steps() {
        assert_eq!(steps(&job(&[reduced(9_000_000), reduced(20_000), reduced(20_000)])), 30);
    }

    #[test]
    fn marks_without_times_are_kept() {
        assert_eq!(steps(&[Mark::default(); 6]), 6);
    }

    #[test]
    fn what_the_recorder_says_holds_whatever_the_times() {
        let said = |same_step, mark| Mark { same_step: Some(same_step), ..mark };
        assert_eq!(steps(&job(&[said(false, reduced(100_000)), said(false, quiet(10))])), 20);
        let marks = job(&[said(false, reduced(10)), said(true, reduced(100_000))]);
        assert_eq!(
            step_ends(&marks[1..5]),
            (vec![StepEnd { mark: 2, gathers: 0 }, StepEnd { mark: 3, gathers: 0 }], 1)
        );
    }
}
