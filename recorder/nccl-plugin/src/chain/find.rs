//! Loads the profiler plugin that NCCL would have loaded, had it not been given this one.

use std::env;
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::Once;

use commtrace_nccl_sys::profiler::{DISPLACED, VARIABLE};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::abi::{NAME, Table};

/// A plugin's library. Dropping it unloads that.
pub(super) struct Found {
    library: Library,
    name: String,
}

impl Found {
    /// The named plugin or the default one, or failing that the net plugin's library.
    pub fn load() -> Option<Self> {
        let name = env::var(DISPLACED).ok().or_else(|| in_files(VARIABLE)).unwrap_or_default();
        if name.eq_ignore_ascii_case("none") {
            return None;
        }
        match Self::open("profiler", &name, 0) {
            Ok(found) if !found.is_commtrace() => return Some(found),
            Err(why) if !name.is_empty() => warn(&name, &why),
            _ => {}
        }
        // NCCL has loaded net plugins by now, in turn until one fitted the hardware, and takes the last.
        let names = env::var("NCCL_NET_PLUGIN").ok().or_else(|| in_files("NCCL_NET_PLUGIN"));
        let names = names.unwrap_or("libnccl-net.so".to_owned());
        let mut listed = names.rsplit(',').filter(|name| !name.is_empty());
        listed.find_map(|name| Self::open("net", name, libc::RTLD_NOLOAD).ok())
    }

    /// A name is a library's, or the end of one. `kind` is that of the plugin.
    fn open(kind: &str, name: &str, flags: c_int) -> Result<Self, String> {
        let open = |file: Option<&str>| {
            // SAFETY: its initializers would have run as NCCL loaded it, at this same point.
            let library = unsafe { Library::open(file, RTLD_NOW | RTLD_LOCAL | flags) };
            library.map(|library| Self { library, name: file.unwrap_or(name).to_owned() })
        };
        let opened = match name {
            "" => open(Some(&format!("libnccl-{kind}.so"))),
            _ if name.eq_ignore_ascii_case("STATIC_PLUGIN") => open(None),
            _ if name.contains('/') || (name.starts_with("lib") && name.ends_with(".so")) => open(Some(name)),
            _ => open(Some(name)).or_else(|_| open(Some(&format!("libnccl-{kind}-{name}.so")))),
        };
        opened.map_err(|error| std::error::Error::source(&error).unwrap_or(&error).to_string())
    }

    /// Its functions for one version of the interface. They are valid while it is loaded.
    pub fn table(&self, version: u8) -> Option<*const Table> {
        // SAFETY: the symbol is taken as an address only.
        let symbol = unsafe { self.library.get::<*const Table>(format!("ncclProfiler_v{version}").as_bytes()) };
        symbol.ok().map(|address| *address).filter(|address| !address.is_null())
    }

    /// The newest of its versions that an NCCL of version `spoken` knows, with that version's functions.
    pub fn newest_table(&self, spoken: u8) -> Option<(u8, *const Table)> {
        let newest = (1..=spoken).rev().find_map(|version| Some((version, self.table(version)?)));
        // A later NCCL speaks to this plugin in an older version than it could to that one.
        if newest.is_none() && self.table(spoken + 1).is_some() {
            warn(&self.name, &format!("it needs a later version of the interface than {spoken}"));
        }
        newest
    }

    /// Whether it is this plugin under another name, or a copy of it.
    fn is_commtrace(&self) -> bool {
        // SAFETY: a table begins with its plugin's name.
        self.table(5).is_some_and(|table| unsafe { &(*table).name }.get() == NAME.get())
    }
}

fn warn(name: &str, why: &str) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| commtrace_recorder::warn(&format!("NCCL's profiler plugin {name:?} gets no events: {why}")));
}

/// What NCCL's configuration files give one of its variables.
fn in_files(variable: &str) -> Option<String> {
    let named = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let user = named.or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
    user.into_iter().chain([PathBuf::from("/etc/nccl.conf")]).find_map(|file| set_in(&file, variable))
}

fn set_in(file: &Path, variable: &str) -> Option<String> {
    let bytes = std::fs::read(file).ok()?;
    let value = |line: &str| Some(line.strip_prefix(variable)?.strip_prefix('=')?.trim().to_owned());
    String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines().find_map(value)
}
