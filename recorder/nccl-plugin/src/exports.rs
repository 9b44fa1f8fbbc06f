//! The tables that NCCL looks up. Their functions go to the copy that is in charge, or where there is another plugin
//! to the chain of both.

use std::ffi::{c_int, c_void};

use crate::abi::{Event, Handle, Joining, NAME, SUCCESS, Table, Text};
use crate::chain::Chain;
use crate::in_charge;

macro_rules! forward {
    ($chain:ident: $($function:ident($($argument:ident: $type:ty),*))*) => {$(
        unsafe extern "C" fn $function($($argument: $type),*) -> c_int {
            // SAFETY: the arguments are NCCL's, for a function of the same contract.
            unsafe {
                match $chain.if_needed() {
                    Some(chain) => chain.$function($($argument),*),
                    None => (in_charge().$function)($($argument),*),
                }
            }
        }
    )*};
}

macro_rules! export {
    ($($symbol:ident = $version:literal)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(non_upper_case_globals)]
        static $symbol: Table = {
            static CHAIN: Chain = Chain::new($version);
            unsafe extern "C" fn init(
                context: *mut Handle,
                id: u64,
                mask: *mut c_int,
                name: Text,
                nodes: c_int,
                size: c_int,
                rank: c_int,
                log: *const (),
            ) -> c_int {
                // SAFETY: the arguments are NCCL's, and `context` is a place to write to.
                unsafe {
                    let Some(shared) = CHAIN.init(&Joining { id, name, nodes, size, rank, log }, mask) else {
                        return (in_charge().init)(context, id, mask, name, nodes, size, rank, log);
                    };
                    context.write(shared);
                }
                SUCCESS
            }
            forward! {
                CHAIN:
                start_event(context: Handle, handle: *mut Handle, event: *mut Event)
                stop_event(handle: Handle)
                record_event_state(handle: Handle, state: c_int, arguments: *const c_void)
                finalize(context: Handle)
            }
            Table { name: NAME, init, start_event, stop_event, record_event_state, finalize }
        };
    )*};
}

// NCCL takes the newest version that it knows. The later ones add events and fields after those that are used here.
export!(ncclProfiler_v5 = 5 ncclProfiler_v6 = 6 ncclProfiler_v7 = 7);
