//! Recording only some of a job's steps.
//!
//! Before the range, calls take their keys and are counted, and only lasting records are written. So the trace starts
//! as one does whose oldest ops were dropped. After the range the recorder stops, unless it has to watch for hangs.

use std::fmt;

use commtrace_schemas::End;

/// Steps by their numbers, which count from 0. The last is the one before `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Steps {
    pub start: u64,
    pub end: Option<u64>,
}

/// Where a rank is, with regard to the range.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Phase {
    Before,
    Inside,
    After,
}

impl Steps {
    pub(crate) fn phase(self, step: u64) -> Phase {
        match self.end {
            _ if step < self.start => Phase::Before,
            Some(end) if step >= end => Phase::After,
            _ => Phase::Inside,
        }
    }

    /// How a rank ends outside the range. It has not finished: the other half of a send or a wait may lie beyond.
    pub(crate) fn end_record(self, detail: &str) -> End {
        End::unknown(format!("recording was limited to steps {self}{detail}"))
    }
}

impl fmt::Display for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}..", self.start)?;
        self.end.map_or(Ok(()), |end| end.fmt(f))
    }
}
