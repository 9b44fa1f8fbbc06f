//! Which groups can have a rank's pool as a symmetric window. NCCL's symmetric kernels reach a peer's buffer at the
//! offset of their own, so the members' pools must be laid out alike.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use commtrace_model::LaunchId;
use commtrace_schemas::{PgId, Registration};

use super::Script;
use crate::data::Pool;

/// The groups that are to have windows, and whose members' pools differ in size or in the place of a collective.
pub(super) fn unlike(scripts: impl Iterator<Item = Script>) -> BTreeSet<PgId> {
    let (mut first, mut unlike) = (BTreeMap::new(), BTreeSet::new());
    for script in scripts {
        for (pg_id, layout) in layouts(&script) {
            if *first.entry(pg_id).or_insert(layout) != layout {
                unlike.insert(pg_id);
            }
        }
    }
    unlike
}

fn layouts(script: &Script) -> impl Iterator<Item = (PgId, u64)> {
    let has_windows =
        |&pg_id: &PgId| script.group(pg_id).is_some_and(|it| it.registered == Some(Registration::Windows));
    let (pool, groups) = (Pool::new(script, true), script.comms.values().map(|comm| comm.pg_id).filter(has_windows));
    let mut hashers = BTreeMap::from_iter(groups.map(|pg_id| (pg_id, DefaultHasher::new())));
    hashers.values_mut().for_each(|hasher| pool.bytes.hash(hasher));
    for (index, (launch, batch)) in script.program.launches.iter().zip(&script.launches).enumerate() {
        let Some(hasher) = script.comms.get(&launch.comm).and_then(|comm| hashers.get_mut(&comm.pg_id)) else {
            continue;
        };
        let places = batch.items.iter().zip(pool.places(LaunchId::new(index)));
        places.filter(|(item, _)| !item.transfer.kind.is_p2p()).for_each(|(_, it)| (it.input, it.output).hash(hasher));
    }
    hashers.into_iter().map(|(pg_id, hasher)| (pg_id, hasher.finish()))
}
