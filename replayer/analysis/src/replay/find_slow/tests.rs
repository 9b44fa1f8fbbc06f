//! The search on simulated allocations.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use super::*;

/// From 0 to 1, and the same for the same key.
fn draw(key: impl Hash) -> f64 {
    (BuildHasherDefault::<DefaultHasher>::default().hash_one(key) >> 11) as f64 / (1u64 << 53) as f64
}

/// `time` is given a pair, a launch and a round in it. As on a cluster, a hang holds up whoever waits for its hosts.
fn run(search: &Search, time: impl Fn(Pair, usize, usize) -> Option<f64>) -> Report {
    let mut evidence = Evidence::default();
    while let rounds @ [_, ..] = &search.next(&evidence)[..] {
        let (mut stuck, mut readings) = (BTreeSet::new(), Vec::new());
        for (index, round) in rounds.iter().enumerate() {
            assert_eq!(BTreeSet::from_iter(round.iter().flatten()).len(), 2 * round.len());
            let mut read = |&pair: &Pair| {
                let is_held = pair.iter().any(|host| stuck.contains(host));
                let seconds = time(pair, evidence.launches, index).filter(|_| !is_held);
                stuck.extend(pair.into_iter().filter(|_| seconds.is_none()));
                (!is_held).then(|| (pair, seconds.map_or(Reading::Hung, Reading::Timed)))
            };
            readings.push(round.iter().filter_map(&mut read).collect());
        }
        evidence.add(readings, Vec::new());
    }
    report(search, &evidence)
}

fn report(search: &Search, evidence: &Evidence) -> Report {
    let hosts = (0..search.hosts).map(|host| host.to_string()).collect();
    Report::new(search, evidence, Setup { hosts, ..Setup::default() })
}

/// With up to 30% of noise on each time.
fn on(hosts: usize, time: impl Fn(Pair) -> Option<f64>) -> Report {
    run(&Search::new(hosts, 1.5, &[], false), |pair, launch, round| {
        time(pair).map(|seconds| seconds * (1.0 + 0.3 * draw((pair, launch, round))))
    })
}

fn names(hosts: &[usize]) -> Vec<String> {
    hosts.iter().map(usize::to_string).collect()
}

fn link(pair: Pair) -> [String; 2] {
    pair.map(|host| host.to_string())
}

const SIZES: [usize; 12] = [3, 4, 5, 6, 7, 8, 9, 16, 33, 100, 999, 1000];

#[test]
fn a_slow_or_hanging_host_is_named_in_about_log_n_rounds() {
    for (hosts, fault) in SIZES.into_iter().flat_map(|hosts| [(hosts, Some(4.0)), (hosts, None)]) {
        for bad in [0, hosts / 2, hosts - 1] {
            let report = on(hosts, |pair| if pair.contains(&bad) { fault } else { Some(1.0) });
            assert_eq!((&report.slow_hosts, &report.exclude), (&names(&[bad]), &names(&[bad])), "{hosts} {fault:?}");
            assert!(report.slow_links.is_empty() && report.unsettled.is_empty());
            // A hang splits the rounds that it holds up.
            let most = (hosts.ilog2() as usize + 12) * if fault.is_some() { 1 } else { 2 };
            assert!(report.rounds <= most, "{} rounds for {hosts} hosts", report.rounds);
        }
    }
}

#[test]
fn equal_hosts_are_alike_after_the_screening() {
    for hosts in SIZES {
        let report = on(hosts, |_| Some(1.0));
        assert_eq!(report.verdict, Verdict::Alike);
        assert_eq!(report.links_tried == report.links, hosts <= 8);
        assert!(report.rounds <= 7.max(hosts.ilog2() as usize + 3));
    }
}

#[test]
fn several_bad_hosts_are_all_named() {
    let many = Vec::from_iter((0..1000).step_by(3));
    for (hosts, bad) in [(4, &[0, 1][..]), (4, &[0, 3]), (5, &[1, 2, 4]), (8, &[0, 1, 2, 3, 4, 5]), (1000, &many)] {
        let report = on(hosts, |pair| Some(if pair.iter().any(|host| bad.contains(host)) { 3.0 } else { 1.0 }));
        assert_eq!((report.slow_hosts, report.slow_links.len()), (names(bad), 0));
    }
    for bad in [[0, 1], [0, 2], [0, 3], [1, 2], [2, 3]] {
        assert_eq!(on(4, |pair| bad.iter().all(|it| !pair.contains(it)).then_some(1.0)).slow_hosts, names(&bad));
        let one_of_each = |pair: Pair| Some(if pair.contains(&bad[1]) { 4.0 } else { 1.0 });
        assert_eq!(on(4, |pair| one_of_each(pair).filter(|_| !pair.contains(&bad[0]))).slow_hosts, names(&bad));
    }
}

#[test]
fn a_slow_or_cut_link_is_named_and_its_hosts_are_not() {
    for (hosts, fault) in SIZES.into_iter().flat_map(|hosts| [(hosts, Some(4.0)), (hosts, None)]) {
        for bad in [[0, 1], [1, 2], [0, hosts - 1]] {
            let report = on(hosts, |pair| if pair == bad { fault } else { Some(1.0) });
            assert_eq!((report.slow_hosts.len(), report.slow_links), (0, vec![link(bad)]), "{hosts} {fault:?}");
            assert_eq!(report.exclude, names(&bad[1..]));
        }
    }
}

#[test]
fn a_far_link_is_tried_if_the_job_used_it_or_all_are_asked_for() {
    let time = |pair, _, _| Some(if pair == [3, 12] { 4.0 } else { 1.0 });
    let unseen = run(&Search::new(16, 1.5, &[], false), time);
    assert_eq!(unseen.verdict, Verdict::Alike);
    assert!(unseen.links_not_tried.unwrap().contains(&link([3, 12])));
    assert_eq!(run(&Search::new(16, 1.5, &[[3, 12]], false), time).slow_links, [link([3, 12])]);
    let all = run(&Search::new(17, 1.5, &[], true), time);
    assert_eq!((all.slow_links, all.links_tried), (vec![link([3, 12])], 17 * 16 / 2));
}

#[test]
fn noise_names_nobody() {
    for (hosts, seed) in [3, 4, 5, 8].into_iter().flat_map(|hosts| (0..500).map(move |seed| (hosts, seed))) {
        let search = Search::new(hosts, 1.5, &[], false);
        let share = f64::from(seed % 10) / 10.0;
        let time_slices = |pair, launch, round| if draw((seed, pair, launch, round)) < share { 2.0 } else { 1.0 };
        let busy_spells = |launch| 1.0 + 3.0 * draw((seed, launch));
        let reports = [
            run(&search, |pair, launch, round| Some(time_slices(pair, launch, round))),
            run(&search, |pair, launch, round| Some(busy_spells(launch) / draw((seed, pair, launch, round)).powf(0.3))),
            run(&search, |pair, launch, _| Some(if launch == 0 && pair.contains(&1) { 9.0 } else { 1.0 })),
        ];
        reports.iter().for_each(|report| assert!(report.exclude.is_empty(), "{hosts} hosts, seed {seed}"));
    }
}

#[test]
fn a_hang_that_does_not_come_back_is_told_and_not_named() {
    let search = Search::new(4, 1.5, &[], false);
    let report = run(&search, |pair, launch, _| (launch > 0 || pair != [0, 3]).then_some(1.0));
    assert_eq!((report.verdict, &report.intermittent[0].hosts), (Verdict::Alike, &names(&[0, 3])));
}

#[test]
fn a_slower_tier_of_the_network_is_no_fault() {
    let tiered = |[low, high]: Pair| if low / 8 == high / 8 { 1.0 } else { 3.0 };
    let report = on(256, |pair| Some(tiered(pair)));
    assert!(report.verdict == Verdict::Alike && report.tier_links > 500);
    assert_eq!(on(256, |pair| Some(if pair.contains(&77) { 12.0 } else { tiered(pair) })).slow_hosts, ["77"]);
}

#[test]
fn a_rack_with_a_slow_uplink_is_what_is_excluded() {
    let report = on(256, |pair| Some(if (pair[0] / 8 == 5) == (pair[1] / 8 == 5) { 1.0 } else { 3.0 }));
    assert_eq!((report.slow_hosts.len(), report.exclude), (0, names(&Vec::from_iter(40..48))));
}

#[test]
fn two_hosts_cannot_be_told_apart() {
    assert_eq!(on(2, |_| Some(4.0)).verdict, Verdict::TooFew);
    let hung = on(2, |_| None);
    assert_eq!((hung.slow_hosts.len(), hung.slow_links), (0, vec![link([0, 1])]));
}

#[test]
fn a_fault_of_all_names_nobody_and_ends_soon() {
    let report = on(100, |_| None);
    assert_eq!((report.verdict, report.rounds), (Verdict::Failed, 3));
}

#[test]
fn a_host_that_cannot_start_gets_a_second_chance() {
    let (search, mut evidence) = (Search::new(4, 1.5, &[], false), Evidence::default());
    for named in [&[][..], &[2]] {
        evidence.add(Vec::new(), vec![Absence { host: 2, reason: "no GPU".to_owned(), is_final: false }]);
        assert_eq!(report(&search, &evidence).slow_hosts, names(named));
        assert_eq!(search.next(&evidence).iter().flatten().any(|pair| pair.contains(&2)), named.is_empty());
    }
}
