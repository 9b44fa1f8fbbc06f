//! What Python is told of a rank before it runs. `commtrace/_replay/brief.py` has the same fields.
//!
//! Launches that move the same data between the same buffers have one **form**, for which Python prepares its calls. A
//! launch whose splits a soak varies has a form to itself.

use std::collections::BTreeSet;

use commtrace_model::{CommKind, LaunchId};
use commtrace_schemas::OpKind;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use crate::data::{Checks, PERIOD, PREMUL_FACTOR, Place, Pool, Wire, in_shares, out_shares};
use crate::protocol::{Order, TorchOrder};
use crate::script::{Item, Script};
use crate::soak::RoundInputs;

/// Makes those ops work in place that torch has in no other form. The user's functions get theirs as in the job.
pub(super) fn put_in_place(script: &mut Script, torch: &TorchOrder) {
    for Item { transfer, .. } in script.launches.iter_mut().flat_map(|batch| &mut batch.items) {
        let is_own = transfer.name.as_ref().is_some_and(|name| torch.custom_ops.contains(name));
        let must_be = !is_own && matches!(transfer.kind, OpKind::AllReduce | OpKind::Broadcast | OpKind::Reduce);
        if must_be && !transfer.in_place {
            std::sync::Arc::make_mut(transfer).in_place = true;
        }
    }
}

/// The brief, as JSON, and the form of each launch.
pub(super) fn write(order: &Order, torch: &TorchOrder, pool: &Pool, checks: Option<&Checks<'_>>) -> (String, Vec<u64>) {
    let (script, mut numbers, mut forms) = (&order.scripts[0], FxHashMap::default(), Vec::new());
    let (program, inputs) = (&script.program, RoundInputs::new(script, order.config, 0));
    let form_of = program.launches.iter().zip(&script.launches).enumerate().map(|(id, (launch, batch))| {
        let places = pool.places(LaunchId::new(id));
        let key =
            batch.items.iter().zip(places).map(|(it, at)| (&it.transfer, it.peer, it.is_uneven, at.input, at.output));
        let alone = batch.items.iter().any(|item| item.split_bounds.is_some()).then_some(id);
        let key = (launch.comm, launch.queue, alone, Vec::from_iter(key));
        let key = rmp_serde::to_vec(&key).expect("these are plain values");
        *numbers.entry(key).or_insert_with(|| {
            forms.push(form(script, &inputs, pool, LaunchId::new(id)));
            forms.len() as u64 - 1
        })
    });
    let form_of = form_of.collect();
    let comms = script.comms.iter().map(|(id, comm)| {
        json!({
            "id": id,
            "ranks": comm.ranks,
            "size": comm.ranks.len(),
            "position": comm.ranks.iter().position(|&rank| rank == program.rank),
            "is_channel": comm.kind == CommKind::Channel,
            "options": script.group(comm.pg_id).map(|group| group.options.clone()).unwrap_or_default(),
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
        "computes": script.computes() || !order.config.jitter().is_zero(),
        "comms": Vec::from_iter(comms),
        "forms": forms,
        "custom_ops": torch.custom_ops,
        "premul_factor": PREMUL_FACTOR,
        "tables": checks.map(tables),
        "period": PERIOD,
    });
    (brief.to_string(), form_of)
}

/// What changes for a soak's next round. `forms` has the form of each launch.
pub(super) fn next_round(script: &Script, checks: &Checks<'_>, pool: &Pool, forms: &[u64]) -> Value {
    let launches = BTreeSet::from_iter(checks.inputs.varied.keys().map(|&(launch, _)| launch));
    let forms = launches.into_iter().map(|id| (forms[id.index()], form(script, &checks.inputs, pool, id)));
    json!({"tables": tables(checks), "forms": Vec::from_iter(forms)})
}

/// In hexadecimal.
fn tables(checks: &Checks<'_>) -> String {
    let digits = checks.patterns.bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

fn form(script: &Script, inputs: &RoundInputs, pool: &Pool, id: LaunchId) -> Value {
    let items = inputs.items(script, id).zip(pool.places(id)).map(|(it, &place)| item(it, place));
    let launch = script.program.launch(id);
    json!({"comm": launch.comm, "queue": launch.queue, "items": Vec::from_iter(items)})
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
        "custom": op.name.as_ref().map(|name| json!({
            "name": name,
            "dtype": op.dtype.to_string(),
            "in_splits": Vec::from_iter((0..op.size).map(|to| op.sent_to(to))),
            "out_splits": Vec::from_iter((0..op.size).map(|from| op.received_from(from))),
        })),
    })
}
