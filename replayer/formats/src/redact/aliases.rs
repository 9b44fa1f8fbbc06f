//! Stand-ins for names. They are numbers in order of appearance, since a hash of a name can be guessed.

use std::sync::Mutex;

use rustc_hash::FxHashMap;

#[derive(Default)]
pub(super) struct Aliases(Mutex<FxHashMap<&'static str, FxHashMap<String, usize>>>);

impl Aliases {
    /// From 1 for each kind, and equal only for equal names.
    pub fn number(&self, kind: &'static str, name: &str) -> usize {
        let mut kinds = self.0.lock().expect("nothing panics under this lock");
        let known = kinds.entry(kind).or_default();
        let next = known.len() + 1;
        known.get(name).copied().unwrap_or_else(|| *known.entry(name.to_owned()).or_insert(next))
    }

    /// Such as `host3`. An empty name stays empty.
    pub fn of(&self, kind: &'static str, name: &str) -> String {
        if name.is_empty() { String::new() } else { format!("{kind}{}", self.number(kind, name)) }
    }

    /// The name itself if it is public, and else its alias.
    pub fn unless(&self, is_public: fn(&str) -> bool, kind: &'static str, name: String) -> String {
        if is_public(&name) { name } else { self.of(kind, &name) }
    }
}
