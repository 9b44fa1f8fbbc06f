//! Finds the rank of each file that does not state it, in its name.
//!
//! Names have other numbers too: a job's, a host's, a process id, a time. So files whose names differ only in numbers
//! are looked at together, and the rank is the number that can be one in all of them and tells them apart.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use commtrace_schemas::MAX_RANKS;

use super::{Error, Options};
use crate::capture::{Capture, Format};

/// Gives each capture its rank. With a prefix, those whose names lack it are left out.
pub fn assign(mut captures: Vec<Capture>, options: &Options) -> Result<Vec<Capture>, Error> {
    if let Some(prefix) = &options.prefix {
        captures.retain_mut(|capture| {
            let named = after(&capture.name, prefix);
            capture.rank = named.and(capture.rank.or(named));
            named.is_some()
        });
        return if captures.is_empty() { Err(Error::NoPrefix(prefix.clone())) } else { Ok(captures) };
    }
    let mut alike = BTreeMap::<_, Vec<&mut Capture>>::new();
    let is_alone = captures.len() == 1;
    for capture in &mut captures {
        alike.entry((capture.format, without_numbers(&capture.name))).or_default().push(capture);
    }
    for mut series in alike.into_values().filter(|series| series.iter().any(|it| it.rank.is_none())) {
        let stated = series.iter().filter_map(|it| it.world_size).max();
        let with_size = |size| read_names(&series, size, is_alone);
        let Some((ranks, note)) = with_size(stated.or(options.world_size)).or_else(|| with_size(stated)) else {
            let name = series.iter().find(|it| it.rank.is_none()).map(|it| it.name.clone()).unwrap_or_default();
            let limit = stated.map_or_else(String::new, |size| format!(" in a world of {size}"));
            return Err(misnamed(&series).unwrap_or(Error::NoRank { name, limit }));
        };
        for (capture, rank) in series.iter_mut().zip(ranks).filter(|(capture, _)| capture.rank.is_none()) {
            capture.rank = Some(rank);
            capture.notes.extend(note.clone());
        }
    }
    Ok(captures)
}

/// The error for a file that states a rank which is not in its name, so that the other names cannot be trusted.
fn misnamed(series: &[&mut Capture]) -> Option<Error> {
    let columns = columns(series);
    series.iter().enumerate().find_map(|(at, &&mut Capture { ref name, rank, .. })| {
        let is_named = |rank: &u32| columns.iter().any(|column| column[at].ends_with(&rank.to_string()));
        rank.filter(|rank| !is_named(rank)).map(|rank| Error::Misnamed { name: name.clone(), rank })
    })
}

/// The numbers that stand in one place of the names, from the last place to the first. A folder's number that all
/// the names share is left out.
fn columns<'a>(series: &'a [&mut Capture]) -> Vec<Vec<&'a str>> {
    let file_name = |capture: &Capture| capture.name.rsplit('/').next().unwrap_or_default().len();
    let places: Vec<Vec<_>> =
        series.iter().map(|it| numbers(&it.name).rev().map(|at| &it.name[at]).collect()).collect();
    let in_file_name =
        numbers(&series[0].name).filter(|at| at.start >= series[0].name.len() - file_name(series[0])).count();
    let columns = (0..places[0].len()).map(|at| (at, Vec::from_iter(places.iter().map(|numbers| numbers[at]))));
    let varies = |column: &[&str]| column.iter().any(|number| *number != column[0]);
    columns.filter(|(at, column)| varies(column) || *at < in_file_name).map(|it| it.1).collect()
}

/// The ranks, and what was assumed in reading them.
fn read_names(series: &[&mut Capture], stated: Option<u32>, is_alone: bool) -> Option<(Vec<u32>, Option<String>)> {
    let fits = |ranks: &Vec<u32>| {
        let mut pairs = series.iter().zip(ranks);
        pairs.all(|(capture, &rank)| rank < stated.unwrap_or(MAX_RANKS) && capture.rank.is_none_or(|own| own == rank))
    };
    let by_word = |word| series.iter().map(|it| after(&it.name.to_lowercase(), word)).collect::<Option<Vec<_>>>();
    let columns = columns(series);

    let worded = ["rank", "rank_", "rank-"].into_iter().filter_map(by_word).filter(fits);
    let is_telling = |ranks: &Vec<u32>| series.len() == 1 || ranks.iter().any(|&rank| rank != ranks[0]);
    // The number in a lone profile's name is as likely a model's or a process's.
    let is_trusted = !is_alone || stated.is_some() || series[0].format == Format::FlightRecorder;
    let numbered = columns.iter().filter(|_| is_trusted).filter_map(|column| {
        let whole = parse(column, 0).filter(fits);
        let cut = (1..column[0].len()).filter_map(|digits| Some((parse(column, digits).filter(fits)?, digits)));
        let mut cut = cut.filter(|(ranks, _)| stated.is_some() || (series.len() > 1 && counts_from_0(ranks)));
        match cut.next().filter(|_| whole.is_none() || stated.is_none()) {
            Some((ranks, digits)) => Some((ranks, Some(column[0][..digits].to_owned()))).filter(|_| series.len() > 1),
            None => Some((whole?, None)),
        }
    });
    let readings: Vec<_> = worded.map(|ranks| (ranks, None)).chain(numbered).collect();
    let distinct = |ranks: &Vec<u32>| BTreeSet::from_iter(ranks).len();
    let best = readings.iter().filter(|it| is_telling(&it.0)).min_by_key(|it| usize::MAX - distinct(&it.0));
    match best.or(readings.first()).cloned() {
        Some((ranks, digits)) => {
            let note = |digits| {
                format!("the {digits} in the files' names is taken for part of their prefix; else pass --prefix")
            };
            Some((ranks, digits.map(note)))
        }
        None if stated == Some(1) => Some((vec![0; series.len()], None)),
        None if is_alone => Some((
            vec![0],
            Some("the file does not say its rank, which is taken to be 0; else pass --prefix".to_owned()),
        )),
        None => None,
    }
}

/// The numbers without some first digits, if all have the same ones there.
fn parse(numbers: &[&str], digits: usize) -> Option<Vec<u32>> {
    let rest = |number: &&str| {
        let rest = number.strip_prefix(numbers[0].get(..digits)?)?;
        rest.parse().ok().filter(|_| digits == 0 || rest == "0" || !rest.starts_with('0'))
    };
    numbers.iter().map(rest).collect()
}

fn counts_from_0(ranks: &[u32]) -> bool {
    BTreeSet::from_iter(ranks).into_iter().zip(0..).all(|(&rank, expected)| rank == expected)
}

/// The number that follows the last `prefix` that has one.
fn after(name: &str, prefix: &str) -> Option<u32> {
    let at_end = |rest: &str| numbers(rest).next().filter(|at| at.start == 0).and_then(|at| rest[at].parse().ok());
    let starts = (0..name.len()).rev().filter_map(|start| name.get(start..)?.strip_prefix(prefix));
    let is_in_number =
        |rest: &&str| prefix.is_empty() && name[..name.len() - rest.len()].ends_with(|c: char| c.is_ascii_digit());
    starts.filter(|rest| !is_in_number(rest)).find_map(at_end).filter(|&rank| rank < MAX_RANKS)
}

/// Where a name has its runs of digits.
pub fn numbers(name: &str) -> impl DoubleEndedIterator<Item = Range<usize>> {
    let mut start = 0;
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).filter_map(|run| {
        start += run.len();
        run[0].is_ascii_digit().then(|| start - run.len()..start)
    });
    Vec::from_iter(runs).into_iter()
}

/// The name with a 0 for each number, and without the ending of its compression.
pub fn without_numbers(name: &str) -> String {
    let mut name = name.trim_end_matches(".gz").trim_end_matches(".zst").to_owned();
    numbers(&name.clone()).rev().for_each(|at| name.replace_range(at, "0"));
    name
}
