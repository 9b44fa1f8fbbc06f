//! `ncclConfig_t`, filled in from a group's options as torch names them.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_uint};
use std::ptr::null;

const UNSET: c_int = c_int::MIN;

/// As NCCL 2.27 has it. An older one reads the part that it knows, and a newer one has defaults for the rest.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
    comm_name: *const c_char,
    collnet_enable: c_int,
    cta_policy: c_int,
    shrink_share: c_int,
    nvls_ctas: c_int,
}

impl Config {
    /// Takes the options that tune a communicator. A network's name is not one of them.
    pub fn of(options: &BTreeMap<String, String>) -> Self {
        let names =
            ["cga_cluster_size", "min_ctas", "max_ctas", "traffic_class", "collnet_enable", "cta_policy", "nvls_ctas"];
        let values = names.map(|name| options.get(name).and_then(|value| value.parse().ok()).unwrap_or(UNSET));
        let [cga_cluster_size, min_ctas, max_ctas, traffic_class, collnet_enable, cta_policy, nvls_ctas] = values;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 22700,
            blocking: 1, // NCCL 2.14 to 2.16 reject it unset
            cga_cluster_size,
            min_ctas,
            max_ctas,
            net_name: null(),
            split_share: UNSET,
            traffic_class,
            comm_name: null(),
            collnet_enable,
            cta_policy,
            shrink_share: UNSET,
            nvls_ctas,
        }
    }
}
