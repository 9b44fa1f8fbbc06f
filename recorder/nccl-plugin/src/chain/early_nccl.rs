//! An NCCL before 2.28 tells a plugin too little for a trace, and must still find the other plugin.
//!
//! It looks here for the table of each version that it knows, newest first. Those symbols are indirect functions: the
//! loader calls one as it is looked up, and gives out its result, which is the other plugin's table or null. So NCCL
//! then calls that plugin itself.

use std::mem::ManuallyDrop;
use std::sync::Once;

use super::find::Found;
use crate::abi::Table;

extern "C" fn resolve<const VERSION: u8>() -> *const Table {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| commtrace_recorder::warn("direct NCCL calls are not recorded: that needs NCCL 2.28 or later"));
    let found = Found::load().filter(|found| found.table(VERSION).is_some()).map(ManuallyDrop::new);
    found.and_then(|found| found.table(VERSION)).unwrap_or_default()
}

macro_rules! export {
    ($($name:ident = $version:literal)*) => {$(
        #[unsafe(no_mangle)]
        // SAFETY: it only jumps to a function of the same signature.
        #[unsafe(naked)]
        extern "C" fn $name() -> *const Table {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!(".type {}, %gnu_indirect_function", "jmp {}", sym $name, sym resolve::<$version>);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(".type {}, %gnu_indirect_function", "b {}", sym $name, sym resolve::<$version>);
        }
    )*};
}

export!(ncclProfiler_v1 = 1 ncclProfiler_v2 = 2 ncclProfiler_v3 = 3 ncclProfiler_v4 = 4);
