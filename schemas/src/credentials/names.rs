//! What a name says of the value that it is given. In this field most tokens, keys and passes are no credentials.

/// The endings of names that are given to nothing else.
const OF_SECRETS: &str = "password passwords passwd passphrase secret secrets credential credentials creds psk cookie \
    authorization apikey accesskey secretkey privatekey accountkey authkey licensekey encryptionkey signingkey \
    subscriptionkey wandbkey accesstoken authtoken apitoken hftoken hubtoken refreshtoken sessiontoken securitytoken \
    socketmagic";
const OFTEN_OF_SECRETS: &str = "token pass pwd auth sig signature";
/// What makes one of those the name of something else.
const HARMLESS_STARTS: &str = "pad eos bos unk sep cls mask start end stop next first last special image per forward \
    backward fwd bwd grad by com";
/// What people call the hashes and ids that look like tokens.
const OF_IDS: &str = "commit sha sha1 sha256 md5 hash rev revision git checksum digest id uuid guid run group pg";

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Secrecy {
    No,
    /// If the value looks random.
    Perhaps,
    /// If the value is assigned to it, and is no small number.
    Likely,
    Certain,
}

pub(super) fn secrecy(name: &str) -> Secrecy {
    let letters = String::from_iter(name.chars().filter(char::is_ascii_alphabetic).map(|c| c.to_ascii_lowercase()));
    let before = |endings: &str| endings.split(' ').find_map(|ending| letters.strip_suffix(ending));
    let is_harmless = |start: &str| HARMLESS_STARTS.split(' ').any(|word| start.ends_with(word));
    match before(OFTEN_OF_SECRETS) {
        _ if before(OF_SECRETS).is_some() => Secrecy::Certain,
        Some(start) if !is_harmless(start) => Secrecy::Likely,
        None if !letters.ends_with("key") => Secrecy::No,
        _ => Secrecy::Perhaps,
    }
}

pub(super) fn is_of_an_id(name: &str) -> bool {
    let last = name.rsplit(['_', '-', '.']).next().unwrap_or_default();
    OF_IDS.split(' ').any(|word| word.eq_ignore_ascii_case(last))
}
