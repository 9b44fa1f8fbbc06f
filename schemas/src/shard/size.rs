//! The bound on a shard's size, as people write it.

/// The bound unless another is given.
pub const DEFAULT_MAX_SIZE: &str = "1GiB";
/// Room for the header, a segment of lasting records and a few of the rest.
const LEAST_BYTES: f64 = (512 << 10) as f64;

/// Parses a size such as `1GiB`, `500 MB`, `1.5g` or `unlimited` into bytes. A bare `K`, `M`, `G` or `T` is binary.
pub fn max_size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    if text == "unlimited" {
        return Ok(u64::MAX);
    }
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let scale = match unit.trim_start().as_bytes() {
        [] | b"b" => Some(1.0),
        [prefix, rest @ ..] => b"kmgt".iter().position(|it| it == prefix).and_then(|at| match rest {
            b"" | b"i" | b"ib" => Some(1024f64.powi(at as i32 + 1)),
            b"b" => Some(1000f64.powi(at as i32 + 1)),
            _ => None,
        }),
    };
    match number.parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale) {
        Some(bytes) if bytes >= LEAST_BYTES => Ok(bytes as u64),
        Some(bytes) => Err(format!("needed at least 512KiB, and that is {bytes:.0} bytes; give a unit, as in 200MiB")),
        None => Err("needed a size such as 1GiB, 200MiB or 500MB, or `unlimited`".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::max_size;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        let good =
            [("1GiB", 1 << 30), (" 1.5 g\n", 3 << 29), ("500MB", 500_000_000), ("2Mi", 2 << 20), ("600000", 600_000)];
        for (text, bytes) in good {
            assert_eq!(max_size(text), Ok(bytes));
        }
        for text in ["", "0", "100", "-1GiB", "GiB", "1,5GiB", "1GiBs", "1e9", "nan", "1.2.3M", "１GiB"] {
            assert!(max_size(text).is_err(), "{text}");
        }
    }
}
