//! Finds NCCL without running Python: in pip's packages first, since that is the one torch uses, and then the system's.

use std::env;
use std::path::{Path, PathBuf};

use crate::{LoadError, Nccl};

const FILE_NAME: &str = "libnccl.so.2";

/// Loads the file that the user chose, or the one in the folder that they chose, or else the first that is found.
pub fn locate(chosen: Option<&Path>) -> Result<Nccl, LoadError> {
    if let Some(chosen) = chosen {
        let path = std::path::absolute(chosen).unwrap_or_else(|_| chosen.to_owned());
        return Nccl::load(&if path.is_dir() { path.join(FILE_NAME) } else { path });
    }
    let folders = package_folders();
    if let Some(path) =
        folders.iter().map(|folder| folder.join("nvidia/nccl/lib").join(FILE_NAME)).find(|path| path.exists())
    {
        return Nccl::load(&path);
    }
    Nccl::load(FILE_NAME.as_ref()).map_err(|error| match error {
        LoadError::Unusable { cause, .. } if cause.contains("No such file") => {
            let places = folders.iter().map(|folder| format!("{}, ", folder.display()));
            LoadError::NotFound { searched: places.collect::<String>() + "LD_LIBRARY_PATH or the system's folders" }
        }
        other => other,
    })
}

/// Where pip may have put packages: for this executable's environment, the active one, and each Python on the PATH.
pub fn package_folders() -> Vec<PathBuf> {
    let list = |name| env::var_os(name).map_or_else(Vec::new, |paths| env::split_paths(&paths).collect());
    let own = env::current_exe().ok().and_then(|exe| Some(exe.parent()?.parent()?.to_owned()));
    let pythons = list("PATH").into_iter().filter(|bin| bin.join("python3").exists());
    let prefixes = (own.into_iter().chain(list("VIRTUAL_ENV")).chain(list("CONDA_PREFIX")))
        .chain(pythons.filter_map(|bin| Some(bin.parent()?.to_owned())))
        .chain(env::home_dir().map(|home| home.join(".local")))
        .chain([PathBuf::from("/usr/local")]);
    // Relative entries are left out, so that the working directory never decides what is loaded.
    let mut folders: Vec<_> = list("PYTHONPATH").into_iter().filter(|folder| folder.is_absolute()).collect();
    for prefix in prefixes.filter(|prefix| prefix.is_absolute()) {
        let mut versions: Vec<_> =
            prefix.join("lib").read_dir().into_iter().flatten().flatten().map(|item| item.path()).collect();
        versions.retain(|path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("python3")));
        versions.sort();
        for folder in versions.iter().flat_map(|path| [path.join("site-packages"), path.join("dist-packages")]) {
            if folder.is_dir() && !folders.contains(&folder) {
                folders.push(folder);
            }
        }
    }
    folders
}
