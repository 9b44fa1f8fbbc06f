//! Puts the page's styles, script and data into one document.

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

macro_rules! joined {
    ($($file:literal),* $(,)?) => { concat!($(include_str!(concat!("page/", $file)), "\n"),*) };
}

const STYLE: &str = joined!("theme.css", "layout.css", "controls.css", "tables.css", "drawings.css");

/// The files are one module, and share their names. What all views use comes first, then one run's view, then many's.
const SCRIPT: &str = concat!(
    joined!("units.js", "dom.js", "drawing.js", "data.js", "chart.js"),
    joined!("waits.js", "findings.js", "lanes.js", "painter.js", "inspector.js", "timeline.js", "controls.js"),
    joined!("lateness.js", "steps.js", "rates.js", "costs.js", "why.js", "run.js"),
    joined!("trend.js", "history.js", "pair.js", "app.js"),
);

/// Its policy lets the browser run this script and these styles alone, and load nothing at all.
pub(super) fn document<'a>(index: &str, details: impl Iterator<Item = &'a str>) -> String {
    let [style_hash, script_hash] = [STYLE, SCRIPT].map(|text| BASE64_STANDARD.encode(Sha256::digest(text)));
    let block = |id: &str, data: &str| format!("<script type=\"application/gzip\" id=\"{id}\">{data}</script>\n");
    let details = details.enumerate().map(|(at, detail)| block(&format!("run-{at}"), detail));
    let data = block("index", index) + &String::from_iter(details);
    let version = env!("CARGO_PKG_VERSION");
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; style-src 'sha256-{style_hash}'; script-src 'sha256-{script_hash}'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="commtrace {version}">
<link rel="icon" href="data:,">
<title>commtrace</title>
<style>{STYLE}</style>
<header><b>commtrace</b><nav></nav><button type="button" id="theme" hidden></button></header>
<main tabindex="-1"><p class="empty">This page needs JavaScript. If it stays like this, save it and open it in a browser.</p></main>
<div id="tip" role="tooltip" hidden></div>
{data}<script type="module">{SCRIPT}</script>
</html>
"#
    )
}
