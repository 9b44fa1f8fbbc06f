//! Where steps end in a rank that has no marks, from the sequence of its ops, graph launches and host syncs.

use super::loops::{self, INNER_ROUNDS, Landmark, Loop};

/// Of two symbols that are as frequent, the one of the later kind is the likelier end of a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Broadcast,
    Message,
    Collective,
    Launch,
    Barrier,
    Sync,
}

/// A call, as told apart from others by its group, its kind and its stack, or else its size.
#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    pub kind: Kind,
    /// The first symbol that differs from this one only in its size, or in the way to its line of the job's code.
    pub line: u32,
}

/// For each step, how many of `text` lie up to its end. `text` holds fewer than 2^32 indexes into `symbols`. Unless the
/// rank `has_finished`, it may end within a step.
pub fn step_ends(text: &[u32], symbols: &[Symbol], has_finished: bool) -> Vec<usize> {
    let found = loops::find(text, symbols);
    let cover = found.as_ref().map_or(0, |it| it.cover);
    if 5 * cover < 4 * text.len() && (0..).zip(symbols).any(|(index, symbol)| symbol.line != index) {
        // Sizes may vary from step to step. A row of ops that only differ in size is as likely one step's buckets.
        let lines: Vec<_> = text.iter().map(|&symbol| symbols[symbol as usize].line).collect();
        let by_lines = loops::find(&lines, symbols).filter(|it| it.has_inner_loop);
        if let Some(found) = by_lines.filter(|it| 4 * it.cover > 5 * cover) {
            return ends_of(&found, &lines, symbols, has_finished);
        }
    }
    found.map_or_else(Vec::new, |found| ends_of(&found, text, symbols, has_finished))
}

fn ends_of(found: &Loop, text: &[u32], symbols: &[Symbol], has_finished: bool) -> Vec<usize> {
    let landmark = match &found.landmark {
        // Count back from the end: what comes before the loop often looks like a step's tail.
        Landmark::Repeat(run) => {
            return Vec::from_iter((run.start + 1..run.end + 1).rev().step_by(found.period()).rev());
        }
        &Landmark::Symbol(symbol) => symbol,
    };
    let line = |at: usize| text.get(at).map(|&symbol| symbols[symbol as usize].line);
    let own: Vec<_> = (0..text.len()).filter(|&at| text[at] == landmark).collect();
    let &[.., before, last] = &own[..] else { return Vec::new() };
    // What follows the landmark in the last two rounds is the rest of a step, unless the last was cut short.
    let is_known_end = !has_finished && (found.kind == Kind::Sync || found.has_inner_loop);
    let follows = |by: &usize| !is_known_end && text.get(last + by) == Some(&text[before + by]);
    let rest = (1..last - before).take_while(follows).count();

    let mut ends = with_other_ways(own, found, text, symbols);
    for index in 0..ends.len() {
        let (at, next) = (ends[index], ends.get(index + 1).map_or(text.len(), |&next| next));
        ends[index] += 1 + (1..=rest).take_while(|by| at + by < next && line(at + by) == line(last + by)).count();
    }
    ends
}

/// Adds to the landmark's places those of steps that reach its line another way: a first step that compiles, or a
/// prefill.
fn with_other_ways(own: Vec<usize>, found: &Loop, text: &[u32], symbols: &[Symbol]) -> Vec<usize> {
    let (line, period, last) = (|at: usize| symbols[text[at] as usize].line, found.period(), own[own.len() - 1]);
    let others = || (0..text.len()).filter(|&at| text[at] != text[last] && line(at) == line(last));
    // One that is in most steps is a part of them. For each: in how many it is, and the last of those.
    let mut seen = vec![(0, usize::MAX); symbols.len()];
    for at in others() {
        let ((steps, latest), step) = (&mut seen[text[at] as usize], own.partition_point(|&end| end < at));
        *steps += usize::from(std::mem::replace(latest, step) != step);
    }
    let mut others = others().filter(|&at| 2 * seen[text[at] as usize].0 <= own.len()).peekable();
    if others.peek().is_none() {
        return own;
    }
    let (mut places, mut tried) = (Vec::<usize>::new(), 0);
    // By symbol: the start of the last stretch that it was seen in, and how often. And the last stretch with a loop.
    let (mut counts, mut counted, mut looping) = (vec![(0, 0); symbols.len()], 0, None);
    for next in own.iter().map(Some).chain([None]) {
        while let Some(at) = others.next_if(|at| next.is_none_or(|next| at < next)) {
            let start = places.last().map_or(0, |before| before + 1);
            for &symbol in &text[start.max(std::mem::replace(&mut counted, at))..at] {
                let (stretch, count) = &mut counts[symbol as usize];
                *count = if std::mem::replace(stretch, start) == start { *count + 1 } else { 1 };
                looping = if *count >= INNER_ROUNDS { Some(start) } else { looping };
            }
            let length = at + 1 - start;
            let is_pass = (found.has_inner_loop || found.kind == Kind::Sync)
                && looping == Some(start)
                && 4 * length >= 3 * period;
            // Comparing at most twice in a period keeps the time linear.
            let mut has_same_lines = || {
                let may_try = length >= period && last + 1 >= period && at >= tried;
                tried = if may_try { at + period / 2 } else { tried };
                may_try && (0..period).all(|back| line(at - back) == line(last - back))
            };
            if next.is_none_or(|next| 2 * (next - at) > period) && (is_pass || has_same_lines()) {
                places.push(at);
            }
        }
        places.extend(next);
    }
    places
}

#[cfg(test)]
mod tests {
    use super::{Kind, Symbol, step_ends};

    /// A capital is on its small letter's line. `s` and `t` are syncs, `l` is a launch, `m` a message, `k` a barrier and
    /// `p` a broadcast.
    fn split(text: &str, has_finished: bool) -> Vec<&str> {
        let symbol = |letter: u8| {
            let kind = match letter.to_ascii_lowercase() {
                b's' | b't' => Kind::Sync,
                b'l' => Kind::Launch,
                b'm' => Kind::Message,
                b'k' => Kind::Barrier,
                b'p' => Kind::Broadcast,
                _ => Kind::Collective,
            };
            Symbol { kind, line: letter.to_ascii_lowercase().into() }
        };
        let (letters, symbols) = (Vec::from_iter(text.bytes().map(u32::from)), Vec::from_iter((0..128).map(symbol)));
        let ends = step_ends(&letters, &symbols, has_finished);
        [0].iter().chain(&ends).zip(&ends).map(|(&start, &end)| &text[start..end]).collect()
    }

    #[track_caller]
    fn assert_steps<S: AsRef<str>>(steps: &[S]) {
        let steps: Vec<_> = steps.iter().map(S::as_ref).collect();
        assert_eq!(split(&(steps.concat() + "z"), true), steps);
    }

    fn pass(layer: &str, layers: usize, end: &str) -> String {
        layer.repeat(layers) + end
    }

    #[test]
    fn finds_the_loop_between_set_up_and_tear_down() {
        assert_steps(&["xyabc", "abc", "abc"]);
        assert_steps(&["xab", "ab"]);
    }

    #[test]
    fn finds_nothing_where_nothing_repeats() {
        for text in ["abcdef", "a", "", "xyaaz", "aAbB", "asSb"] {
            assert_eq!(split(text, true), [""; 0]);
        }
    }

    fn random(letters: &str, length: usize, seed: u64) -> String {
        let draw = |at| crate::selection::mix([seed, at as u64]) as usize % letters.len();
        (0..length).map(|at| &letters[draw(at)..][..1]).collect()
    }

    #[test]
    fn calls_in_a_random_order_have_no_steps() {
        for (letters, length) in [("abcdef", 300), ("abcdefghijnoqruvwxy", 200), ("abcdefghijnoqruvwxy", 5000)] {
            (0..20).for_each(|seed| assert_eq!(split(&random(letters, length, seed), true), [""; 0], "seed {seed}"));
        }
    }

    #[test]
    fn the_order_within_steady_steps_may_be_random() {
        assert_steps(&Vec::from_iter((0..20).map(|step| random("abcdef", 30, step) + "g")));
        assert_steps(&Vec::from_iter((0..5).map(|step| random("abcdef", 30, step) + "s")));
    }

    #[test]
    fn prefers_the_pass_to_its_layers() {
        for (layer, end, rounds) in [("a", "g", 3), ("a", "s", 2), ("ab", "s", 50), ("asb", "gt", 9), ("asb", "g", 9)] {
            assert_steps(&vec![pass(layer, 64, end); rounds]);
        }
    }

    #[test]
    fn prefers_the_step_to_its_microbatches() {
        assert_steps(&vec![pass(&pass("a", 8, "m"), 16, "g"); 3]);
        assert_steps(&vec![pass(&pass("a", 8, "bbbb"), 4, "g"); 10]);
    }

    #[test]
    fn finds_a_step_in_which_every_op_recurs() {
        assert_steps(&["aaaaabababab"; 5]);
    }

    #[test]
    fn steps_may_differ_in_length() {
        assert_steps(&[9, 12, 10, 8, 12, 11, 9].map(|layers| pass("a", layers, "g")));
        assert_steps(&[40, 4, 25, 90, 7, 33].map(|layers| pass("a", layers, "s")));
    }

    #[test]
    fn a_prefill_among_decodes_is_a_step() {
        for (prefill, decode) in [("S", "ls"), ("s", "ls"), ("S", "bbbbbbbbs"), ("G", "bbbbbbbbg")] {
            let request = |tokens| [vec![pass("a", 8, prefill)], vec![decode.to_owned(); tokens]].concat();
            assert_steps(&[request(9), request(2), request(14)].concat());
            assert_steps(&[request(9), request(9), request(9)].concat());
        }
        assert_steps(&[vec![pass("ab", 64, "S")], vec!["ls".to_owned(); 5]].concat());
    }

    #[test]
    fn a_regular_evaluation_or_checkpoint_is_part_of_a_step() {
        for (step, extra) in [("aaaas", "eeeet"), ("aaaag", "eeeeh"), ("aaaag", "k"), ("as", "k"), ("ls", "et")] {
            let steps = (0..30).map(|number| if number % 10 == 5 { extra.to_owned() + step } else { step.to_owned() });
            assert_steps(&Vec::from_iter(steps));
        }
    }

    #[test]
    fn a_stray_op_costs_no_step() {
        assert_steps(&["ab", "ab", "ab", "xab", "ab", "yab", "ab"]);
    }

    #[test]
    fn a_warm_up_may_differ() {
        assert_steps(&["AB", "ab", "ab"]);
        assert_steps(&["abSls", "ls", "ls"]);
        assert_steps(&[vec![pass("p", 300, "ab")], vec!["ab".to_owned(); 9]].concat());
    }

    #[test]
    fn sizes_may_vary_where_there_are_no_stacks() {
        let is_large = |step: u32| 0x9e37_79b9_7f4a_7c15_u64 >> step & 1 == 1;
        assert_steps(&Vec::from_iter((0..64).map(|step| if is_large(step) { "AAAAAG" } else { "aaaaag" })));
    }

    #[test]
    fn a_pass_that_was_cut_short_is_no_step() {
        assert_eq!(split("aaaasaaaasaaaasaa", false), ["aaaas"; 3]);
    }
}
