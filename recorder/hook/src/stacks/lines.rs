//! Finds an instruction's line in a code object's `co_linetable`. Any bytes are safe to pass.

/// Python 3.10: pairs of how many bytes of code, and how many lines further on.
pub fn from_line_table(table: &[u8], first_line: i32, offset: usize) -> Option<u32> {
    const NO_LINE: i8 = -128;
    let entry =
        |&[bytes, lines]: &[u8; 2]| (bytes.into(), Some(lines as i8).filter(|&it| it != NO_LINE).map(i32::from));
    find(table.as_chunks().0.iter().map(entry), first_line, offset)
}

/// Python 3.11 and later: entries of any length, each starting with the only byte in it that has its top bit set.
pub fn from_location_table(table: &[u8], first_line: i32, offset: usize) -> Option<u32> {
    let entry = |entry: &[u8]| {
        let lines = match entry[0] >> 3 & 15 {
            15 => None,
            13 | 14 => Some(signed_varint(&entry[1..])),
            form @ 10..=12 => Some(i32::from(form) - 10),
            _ => Some(0),
        };
        (usize::from((entry[0] & 7) + 1) * 2, lines)
    };
    find(table.chunk_by(|_, next| next & 128 == 0).map(entry), first_line, offset)
}

/// `entries` gives the size of each run of code, and its distance in lines from the last run that had a line.
fn find(entries: impl Iterator<Item = (usize, Option<i32>)>, mut line: i32, offset: usize) -> Option<u32> {
    let mut end = 0;
    for (bytes, lines) in entries {
        (end, line) = (end + bytes, line.wrapping_add(lines.unwrap_or(0)));
        if offset < end {
            return lines.and(u32::try_from(line).ok()).filter(|&line| line > 0);
        }
    }
    None
}

/// Six bits a byte, lowest first, with the sign in the lowest bit of all.
fn signed_varint(bytes: &[u8]) -> i32 {
    let last = bytes.iter().position(|byte| byte & 64 == 0).map_or(0, |last| last + 1);
    let value = bytes[..last].iter().rfold(0u32, |sum, byte| sum << 6 | u32::from(byte & 63));
    if value & 1 == 0 { (value >> 1) as i32 } else { -((value >> 1) as i32) }
}
