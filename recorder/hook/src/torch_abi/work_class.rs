//! Whether an object's vtable is one that [`super::work`] can copy and change.
//!
//! The self-test sees only gloo's `Work`. Any backend may bring a class of its own, built against other headers, so each
//! class is checked at its first op. The layouts are those of the Itanium C++ ABI.

use super::loaded::{Loaded, exported_name};
use super::symbol;

/// The room in a copy. torch's own classes have fewer than 32 virtual functions.
pub const SLOTS: usize = 256;

const WORK_TYPE: &str = "N4c10d4WorkE";
/// How the name of pybind11's class for a Python subclass ends.
const TRAMPOLINE: &str = "6PyWorkE";
/// What a mangled name has in it if it is that of any class's `wait`.
const WAIT: &str = "4waitENSt6chrono8duration";
const LONGEST_NAME: usize = 4096;
/// More classes than any real hierarchy has, so that garbage ends the search.
const MOST_CLASSES: usize = 64;

/// `Work`'s own vtable, and the places of its virtual functions.
pub struct Base {
    vtable: usize,
    pub wait: usize,
    pub get_future: usize,
    pub is_completed: usize,
    pub source_rank: usize,
}

/// What a vtable pointer points to.
pub struct Table {
    /// The offset to the top of the object, and its type.
    pub prefix: [usize; 2],
    /// What follows the last function is other data of its library, or zeros.
    pub slots: [usize; SLOTS],
}

impl Base {
    pub fn link() -> Result<Self, String> {
        // SAFETY: the symbol is taken as an address only.
        let address = |name| unsafe { symbol::<usize>(name) };
        // A vtable's symbol is at its prefix.
        let (loaded, vtable) = (Loaded::now(), address("_ZTVN4c10d4WorkE")? + size_of::<[usize; 2]>());
        let functions = functions(&loaded, vtable);
        let place = |name| {
            let function = address(name)?;
            functions.iter().position(|&it| it == function).ok_or_else(|| format!("{name} is not virtual"))
        };
        Ok(Self {
            vtable,
            wait: place("_ZN4c10d4Work4waitENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE")?,
            get_future: place("_ZN4c10d4Work9getFutureEv")?,
            is_completed: place("_ZN4c10d4Work11isCompletedEv")?,
            source_rank: place("_ZNK4c10d4Work10sourceRankEv")?,
        })
    }

    /// The table of a class that derives from `Work` as expected, or else a sentence on what is wrong with it.
    pub fn check(&self, vtable: usize) -> Result<Table, String> {
        let loaded = Loaded::now();
        let identify = || {
            let prefix = [loaded.word(vtable, -2)?, loaded.word(vtable, -1)?];
            Some((prefix, type_name(&loaded, prefix[1])?))
        };
        let (prefix, name) = identify().ok_or("their Work has no run-time type")?;
        let checked = check_ancestry(&loaded, prefix).and_then(|()| self.check_slots(&loaded, vtable));
        checked.map_err(|fault| format!("their Work, a {name}, {fault}"))?;
        Ok(Table { prefix, slots: std::array::from_fn(|slot| loaded.word(vtable, slot as isize).unwrap_or(0)) })
    }

    fn check_slots(&self, loaded: &Loaded, vtable: usize) -> Result<(), &'static str> {
        let (own, inherited) = (functions(loaded, vtable), functions(loaded, self.vtable));
        if own.len() == SLOTS {
            return Err("has too many virtual functions");
        }
        let has_moved = |(slot, function)| inherited.contains(function) && inherited.get(slot) != Some(function);
        let is_short =
            [self.wait, self.get_future, self.is_completed, self.source_rank].iter().any(|&it| it >= own.len());
        // Within one library the headers were the same, and the linker may have given like functions one address.
        let is_foreign = loaded.library(vtable) != loaded.library(self.vtable);
        let is_shifted = || {
            own.iter().take(inherited.len()).enumerate().any(has_moved)
                || exported_name(own[self.wait]).is_some_and(|name| !name.contains(WAIT))
        };
        if is_short || (is_foreign && is_shifted()) { Err("was built for another torch") } else { Ok(()) }
    }
}

/// A vtable's functions, up to `SLOTS`. It ends at the first word that is no address of code, if not before.
fn functions(loaded: &Loaded, vtable: usize) -> Vec<usize> {
    (0..SLOTS as isize).map_while(|slot| loaded.word(vtable, slot).filter(|&word| loaded.is_code(word))).collect()
}

fn check_ancestry(loaded: &Loaded, [offset_to_top, type_info]: [usize; 2]) -> Result<(), &'static str> {
    let (mut classes, mut work_offset) = (vec![Ancestor { type_info, offset: 0, is_virtual: false }], None);
    for index in 0..MOST_CLASSES {
        let Some(&class) = classes.get(index) else { break };
        let (name, bases) =
            type_name(loaded, class.type_info).zip(bases(loaded, class)).ok_or("has a type that cannot be read")?;
        if class.is_virtual {
            // Their offsets lie before the prefix, where a copy has none.
            return Err("has a virtual base");
        } else if name.ends_with(TRAMPOLINE) {
            // Python calls the subclass's methods without the vtable.
            return Err("is written in Python");
        }
        work_offset = work_offset.or((name == WORK_TYPE).then_some(class.offset));
        classes.extend(bases);
    }
    match work_offset.filter(|_| classes.len() <= MOST_CLASSES) {
        None => Err("is no c10d::Work"),
        Some(0) if offset_to_top == 0 => Ok(()),
        // Then the object has a second vtable, through which it can be waited for and destroyed.
        Some(_) => Err("has another base before c10d::Work"),
    }
}

#[derive(Clone, Copy)]
struct Ancestor {
    type_info: usize,
    /// From the start of the whole object.
    offset: usize,
    is_virtual: bool,
}

fn type_name(loaded: &Loaded, type_info: usize) -> Option<String> {
    // A star marks a type that is local to its library.
    Some(loaded.text(loaded.word(type_info, 1)?, LONGEST_NAME)?.trim_start_matches('*').to_owned())
}

/// A `type_info` is itself an object of one of three classes, by how many bases it describes.
fn bases(loaded: &Loaded, class: Ancestor) -> Option<Vec<Ancestor>> {
    let field = |index: usize| loaded.word(class.type_info, index as isize);
    match type_name(loaded, loaded.word(field(0)?, -1)?)?.as_str() {
        "N10__cxxabiv117__class_type_infoE" => Some(Vec::new()),
        "N10__cxxabiv120__si_class_type_infoE" => Some(vec![Ancestor { type_info: field(2)?, ..class }]),
        "N10__cxxabiv121__vmi_class_type_infoE" => {
            let count = (field(2)? >> 32).min(MOST_CLASSES);
            let base = |index| {
                let (type_info, offset_and_flags) = (field(3 + 2 * index)?, field(4 + 2 * index)?);
                let offset = class.offset.wrapping_add(offset_and_flags >> 8);
                Some(Ancestor { type_info, offset, is_virtual: offset_and_flags & 1 != 0 })
            };
            (0..count).map(base).collect()
        }
        _ => None,
    }
}
