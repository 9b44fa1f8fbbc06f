//! Words that have the shape of a token.

/// How issuers begin their tokens: Hugging Face, the model APIs, GitHub, GitLab, Slack, AWS, Google, PyPI, npm, NVIDIA,
/// Weights & Biases, and any JSON Web Token.
const PREFIXES: &str = "hf_ sk- sk_ ghp_ gho_ ghs_ ghu_ ghr_ github_pat_ glpat- xoxb- xoxp- xoxa- xoxs- xapp- AKIA ASIA \
    AIza ya29. pypi- npm_ nvapi- wandb_v1_ eyJ";

/// No shorter word can be told from a name.
pub(super) const SHORTEST: usize = 12;

fn longest_run(word: &str) -> &str {
    word.split(|c: char| !c.is_ascii_alphanumeric()).max_by_key(|run| run.len()).unwrap_or_default()
}

/// How often a digit meets a letter, or a capital follows a small letter. Random text does so at four places in ten,
/// and names such as `Qwen2VLForConditionalGeneration` at fewer than two.
fn turns(text: &str) -> usize {
    let is_turn = |&[a, b]: &[u8; 2]| {
        let are_plain = a.is_ascii_alphanumeric() && b.is_ascii_alphanumeric();
        are_plain && (a.is_ascii_digit() != b.is_ascii_digit() || (a.is_ascii_lowercase() && b.is_ascii_uppercase()))
    };
    text.bytes().zip(text.bytes().skip(1)).filter(|&(a, b)| is_turn(&[a, b])).count()
}

/// `hf_hub_download` has such a prefix too, and no long run of letters or digits after it.
pub(super) fn is_issued(word: &str) -> bool {
    let mut rests = PREFIXES.split(' ').filter_map(|prefix| word.strip_prefix(prefix));
    word.len() > 16
        && rests.any(|rest| rest.len() >= 16 && (longest_run(rest).len() >= 14 || 4 * turns(rest) >= rest.len()))
}

/// Whether it is too long and too mixed for a name. C++ symbols are both, and are kept.
pub(super) fn is_random(word: &str) -> bool {
    let run = longest_run(word);
    let has = |is: fn(&u8) -> bool| run.bytes().any(|byte| is(&byte));
    let least = if has(u8::is_ascii_lowercase) && has(u8::is_ascii_uppercase) { 20 } else { 32 };
    word.len() >= least && run.len() + 4 >= least && 4 * turns(run) >= run.len() && !word.starts_with("_Z")
}

pub(super) fn is_hash(word: &str) -> bool {
    word.len() >= 32 && word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether it is 30 bytes or more in Base64, whose slashes make it look like a path.
pub(super) fn is_base64(text: &str) -> bool {
    text.len() >= 40 && text.len().is_multiple_of(4) && !text.starts_with('/') && 5 * turns(text) >= text.len() && {
        let capitals = text.bytes().filter(u8::is_ascii_uppercase).count();
        4 * capitals >= text.len() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte))
    }
}

/// A weaker test, for a value whose name already suggests a credential.
pub(super) fn may_be_random(value: &str) -> bool {
    let run = longest_run(value);
    let is_uuid = value.len() == 36 && value.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    is_uuid || (run.len() >= SHORTEST && 6 * turns(run) >= run.len()) || is_hash(run)
}
