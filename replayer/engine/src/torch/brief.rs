//! What Python is told of a rank before it runs. `commtrace/_replay/brief.py` has the same fields.
//!
//! Launches that move the same data between the same buffers have one **form**, for which Python prepares its calls.

use commtrace_plan::{CommKind, LaunchId};
use commtrace_schemas::OpKind;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use crate::data::{PERIOD, PREMUL_FACTOR, Patterns, Place, Pool, Wire, in_shares, out_shares};
use crate::protocol::{Order, TorchOrder};
use crate::script::{Item, Script};

/// Makes those ops work in place that torch has in no other form.
pub(super) fn put_in_place(script: &mut Script) {
    for Item { transfer, .. } in script.launches.iter_mut().flat_map(|batch| &mut batch.items) {
        transfer.in_place |= matches!(transfer.kind, OpKind::AllReduce | OpKind::Broadcast | OpKind::Reduce);
    }
}

/// The brief, as JSON, and the form of each launch.
pub(super) fn write(order: &Order, torch: &TorchOrder, pool: &Pool, patterns: Option<&Patterns>) -> (String, Vec<u64>) {
    let (script, mut numbers, mut forms) = (&order.scripts[0], FxHashMap::default(), Vec::new());
    let program = &script.program;
    let form_of = program.launches.iter().zip(&script.launches).enumerate().map(|(id, (launch, batch))| {
        let places = pool.places(LaunchId::new(id));
        let key =
            batch.items.iter().zip(places).map(|(it, at)| (&it.transfer, it.peer, it.is_uneven, at.input, at.output));
        let key = rmp_serde::to_vec(&(launch.comm, launch.queue, Vec::from_iter(key))).expect("these are plain values");
        *numbers.entry(key).or_insert_with(|| {
            let items: Vec<_> = batch.items.iter().zip(places).map(|(it, &place)| item(it, place)).collect();
            forms.push(json!({"comm": launch.comm, "queue": launch.queue, "items": items}));
            forms.len() as u64 - 1
        })
    });
    let form_of = form_of.collect();
    let comms = script.comms.iter().map(|(id, comm)| {
        json!({
            "id": id,
            "size": comm.ranks.len(),
            "position": comm.ranks.iter().position(|&rank| rank == program.rank),
            "is_channel": comm.kind == CommKind::Channel,
            "options": script.options.get(&comm.pg_id).cloned().unwrap_or_default(),
            "high_priority": script.group(comm.pg_id).is_some_and(|group| group.high_priority),
        })
    });
    let brief = json!({
        "world": script.run.world,
        "rank": program.rank,
        "world_size": script.run.world_size,
        "place_on_host": order.gpu,
        "library": torch.library,
        "device": torch.device,
        "listen": torch.listen,
        "host": torch.host,
        "pool_bytes": pool.bytes,
        "priorities": program.priorities,
        "marks": program.marks,
        "computes": script.computes(),
        "comms": Vec::from_iter(comms),
        "forms": forms,
        "premul_factor": PREMUL_FACTOR,
        "tables": patterns.map(|patterns| &patterns.bytes),
        "period": PERIOD,
    });
    (brief.to_string(), form_of)
}

fn item(item: &Item, place: Place) -> Value {
    let (op, wire) = (&item.transfer, Wire::of(&item.transfer));
    let is_split = item.is_uneven || matches!(op.kind, OpKind::Gather | OpKind::Scatter);
    let in_bytes = |shares: &mut dyn Iterator<Item = (u64, u64)>| {
        Vec::from_iter(shares.take_while(|_| is_split).map(|(_, count)| count * op.element_bytes()))
    };
    json!({
        "kind": op.kind.to_string(),
        "element": format!("{:?}", wire.element),
        "reduction": wire.reduction.map(|reduction| reduction.to_string()),
        "size": op.size,
        "position": op.position,
        "root": op.root,
        "peer": item.peer,
        "input": [place.input, op.in_count * op.element_bytes()],
        "output": [place.output, item.out_bytes()],
        "is_uneven": item.is_uneven,
        "sent": in_bytes(&mut in_shares(op)),
        "received": in_bytes(&mut out_shares(op)),
    })
}
