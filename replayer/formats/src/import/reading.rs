//! Tells a file's format from its content while it reads it, since a stream cannot be read twice.

use std::io::{self, BufRead};

use serde_json::{Map, Value};

use crate::capture::{Capture, Format};
use crate::sources::json::{CutOff, Scanner};
use crate::sources::pickle::Pickle;
use crate::sources::{Label, Syntax};
use crate::torch::{DistributedInfo, RECORD};
use crate::{execution_trace, flight_recorder, kineto};

/// The fields beside the events that are of use.
const FIELDS: [&str; 11] = [
    "schema",
    "pid",
    "distributedInfo",
    "deviceProperties",
    "baseTimeNanoseconds",
    "host_name",
    "version",
    "comm_lib_version",
    "nccl_version",
    "pg_config",
    "pg_status",
];

/// The capture, or else what the file is instead.
pub fn read(label: &Label, syntax: Syntax, bytes: &mut dyn BufRead) -> Result<Capture, &'static str> {
    let mut capture = Capture { name: label.name.clone(), ..Capture::default() };
    match syntax {
        Syntax::Json => read_json(bytes, &mut capture).ok_or("JSON of another kind")?,
        Syntax::Pickle => flight_recorder::read_pickle(&Pickle::read(bytes)?, &mut capture)
            .ok_or("a pickle that is no dump, or is cut off before its groups")?,
        Syntax::Own => return Err("a trace of commtrace's own, which has to be named alone"),
        Syntax::Unknown => return Err("neither a JSON object nor a pickle"),
        Syntax::Other(what) => return Err(what),
    }
    // A checksum comes last.
    capture.is_cut_off |= io::copy(bytes, &mut io::sink()).is_err();
    capture.calls.shrink_to_fit();
    capture.timings.shrink_to_fit();
    Ok(capture)
}

#[derive(Default)]
struct Document {
    fields: Map<String, Value>,
    dump: flight_recorder::Reader,
    nodes: Option<execution_trace::Reader>,
    events: Option<kineto::Reader>,
    malformed: usize,
}

fn read_json(text: &mut dyn BufRead, capture: &mut Capture) -> Option<()> {
    let mut document = Document::default();
    capture.is_cut_off = document.scan(&mut Scanner::new(text), capture).is_err();
    let Document { mut fields, dump, nodes, events, malformed } = document;
    if malformed > 0 {
        capture.note(format!("{malformed} malformed event(s) that may be ops were left out"));
    }
    let backends = match fields.remove("distributedInfo").map(serde_json::from_value::<DistributedInfo>) {
        Some(Ok(info)) => info.add_to(capture),
        Some(Err(_)) => {
            capture.note("its distributedInfo is malformed, and was left out");
            Vec::new()
        }
        None => Vec::new(),
    };
    let mut field = |name| fields.remove(name).unwrap_or_default();
    capture.process.host = field("host_name").as_str().map(str::to_owned);
    if let Some(mut reader) = events {
        capture.format = Format::Kineto;
        reader.profile.backends = backends;
        reader.base_ns = field("baseTimeNanoseconds").as_u64().unwrap_or(0);
        reader.devices = serde_json::from_value(field("deviceProperties")).unwrap_or_default();
        reader.finish(capture);
    } else if let Some(reader) = nodes.filter(|_| field("schema").is_string()) {
        capture.format = Format::ExecutionTrace;
        capture.process.pid = field("pid").as_u64().and_then(|pid| pid.try_into().ok()).filter(|&pid| pid != 0);
        reader.profile.finish(capture);
    } else {
        dump.finish(serde_json::from_value(fields.into()).unwrap_or_default(), capture)?;
    }
    Some(())
}

impl Document {
    fn scan(&mut self, scanner: &mut Scanner<'_>, capture: &mut Capture) -> Result<(), CutOff> {
        scanner.enter(b'{')?.then_some(()).ok_or(CutOff)?;
        while let Some(key) = scanner.key()? {
            if ["traceEvents", "nodes", "entries"].contains(&key.as_str()) && scanner.enter(b'[')? {
                self.scan_items(&key, scanner, capture)?;
                continue;
            }
            let value = scanner.value()?;
            if FIELDS.contains(&key.as_str()) {
                self.fields.insert(key, serde_json::from_slice(&value).unwrap_or_default());
            }
        }
        Ok(())
    }

    fn scan_items(&mut self, key: &str, scanner: &mut Scanner<'_>, capture: &mut Capture) -> Result<(), CutOff> {
        let malformed = &mut self.malformed;
        let mut count = |item: &str, outcome: Option<()>| {
            let may_be_op =
                || item.is_empty() || ["c10d::", RECORD, "ccl:", "gloo:"].iter().any(|word| item.contains(word));
            *malformed += usize::from(outcome.is_none() && may_be_op());
        };
        match key {
            "traceEvents" => {
                let events = self.events.get_or_insert_default();
                scanner.items(|batch| {
                    batch
                        .parse(kineto::parse)
                        .for_each(|(item, it)| count(item, it.and_then(|it| events.add(it, capture))));
                    Ok(())
                })
            }
            "nodes" => {
                let nodes = self.nodes.get_or_insert_default();
                scanner.items(|batch| {
                    batch
                        .parse(execution_trace::parse)
                        .for_each(|(item, it)| count(item, it.and_then(|it| nodes.add(it, capture))));
                    Ok(())
                })
            }
            _ => scanner.items(|batch| self.dump.add_json(batch, capture).ok_or(CutOff)),
        }
    }
}
