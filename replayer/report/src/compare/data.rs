//! The text of `compare --data`.

use commtrace_analysis::compare::data::{DataComparison, Difference, Side};
use commtrace_schemas::Fingerprint;

use crate::findings::paragraph;
use crate::units::count;

const SHOWN_SITES: usize = 5;

pub fn data_text(comparison: &DataComparison) -> String {
    let DataComparison { compared_ops, different_ops, unpaired_ops, object_ops, different_sites, .. } = comparison;
    let compared = count(*compared_ops, "op");
    let mut text = match &comparison.first_difference {
        None => paragraph("", "  ", &format!("EQUAL: the {compared} that both runs have carried the same values.")),
        Some(first) => {
            let mut details = vec![format!("base: {}", values(&first.base)), format!("new: {}", values(&first.new))];
            details.extend(comparison.earlier_parameter.iter().map(|it| format!("before that, {}", place(it))));
            details.extend(
                (!first.hosts.is_empty()).then(|| format!("in the new run, that was on {}", first.hosts.join(", "))),
            );
            let sites = different_sites[..different_sites.len().min(SHOWN_SITES)].join(", ");
            let sites = if sites.is_empty() { sites } else { format!(", first at {sites}") };
            details.push(format!("of {compared}, {different_ops} differ{sites}"));
            let details = details.iter().map(|line| paragraph("  - ", "    ", line));
            [paragraph("DIFFERENT: ", "  ", &format!("{}.", place(first))), paragraph("  ", "  ", meaning(first.side))]
                .into_iter()
                .chain(details)
                .collect()
        }
    };
    for (&ops, run) in unpaired_ops.iter().zip(["base", "new run"]).filter(|&(&ops, _)| ops > 0) {
        text += &paragraph("note: ", "      ", &format!("only the {run} has the values of {}", count(ops, "more op")));
    }
    if *object_ops > 0 {
        let note = format!("left out: {} with pickled objects, whose bytes differ by chance", count(*object_ops, "op"));
        text += &paragraph("note: ", "      ", &note);
    }
    text
}

fn place(Difference { step, ranks, site, side, what, .. }: &Difference) -> String {
    let part = match side {
        Side::Input => "the input of ",
        Side::Output => "the output of ",
        Side::Parameter => "",
    };
    let (site, plural) =
        (site.as_ref().map_or_else(String::new, |it| format!(" at {it}")), if ranks.len() == 1 { "" } else { "s" });
    format!("in step {step}, {part}{what}{site} differs on rank{plural} {}", crate::ranks(ranks))
}

fn meaning(side: Side) -> &'static str {
    match side {
        Side::Input => {
            "All that came there from earlier ops was equal, so the difference arose in compute or in the data."
        }
        Side::Output => {
            "The inputs were equal, so the difference arose in communication: by a fault, or in a reduction by another \
             algorithm."
        }
        Side::Parameter => {
            "Every op was equal, so the difference arose in the optimizer or in a gradient that no op carried."
        }
    }
}

fn values(values @ Fingerprint { hash, max_abs, nan, .. }: &Fingerprint) -> String {
    let non_finite = nan.saturating_add(values.infinite());
    let non_finite = if non_finite > 0 { format!(", {non_finite} not finite") } else { String::new() };
    format!("hash {hash:015x}, largest magnitude {:.6e}{non_finite}", max_abs.0)
}
