//! Which of a job's environment variables a replay may set again.
//!
//! A trace can come from anyone, and NCCL has variables that load a library, write a file or name a host. So only the
//! names listed here count, and only with a value that is a number or a few plain words.

use std::collections::BTreeMap;

/// Each without its `NCCL_`.
const NCCL: &str = "ALGO PROTO BUFFSIZE LL_BUFFSIZE LL128_BUFFSIZE NTHREADS LL128_NTHREADS THREAD_THRESHOLDS \
    MIN_NCHANNELS MAX_NCHANNELS MIN_NRINGS MAX_NRINGS MIN_CTAS MAX_CTAS CGA_CLUSTER_SIZE CTA_POLICY \
    MIN_P2P_NCHANNELS MAX_P2P_NCHANNELS NCHANNELS_PER_NET_PEER P2P_NET_CHUNKSIZE P2P_NVL_CHUNKSIZE P2P_PCI_CHUNKSIZE \
    P2P_LL_THRESHOLD P2P_DISABLE P2P_LEVEL P2P_DIRECT_DISABLE P2P_READ_ENABLE P2P_USE_CUDA_MEMCPY P2P_PXN_LEVEL \
    PXN_DISABLE PXN_C2C SHM_DISABLE SHM_USE_CUDA_MEMCPY NVLS_ENABLE NVLS_CHUNKSIZE NVLS_NCHANNELS NVB_DISABLE \
    MNNVL_ENABLE COLLNET_ENABLE COLLNET_NODE_THRESHOLD CROSS_NIC CUMEM_ENABLE CUMEM_HOST_ENABLE WIN_ENABLE \
    DMABUF_ENABLE RUNTIME_CONNECT GRAPH_REGISTER GRAPH_MIXING_SUPPORT LOCAL_REGISTER LAUNCH_MODE \
    LAUNCH_ORDER_IMPLICIT WORK_FIFO_BYTES MEM_SYNC_DOMAIN IGNORE_CPU_AFFINITY NET_GDR_LEVEL NET_GDR_READ NET_GDR_C2C \
    NET_SHARED_BUFFERS NET_SHARED_COMMS SOCKET_NTHREADS NSOCKS_PERTHREAD IB_DISABLE IB_QPS_PER_CONNECTION \
    IB_SPLIT_DATA_ON_QPS IB_AR_THRESHOLD IB_ADAPTIVE_ROUTING IB_PCI_RELAXED_ORDERING IB_TIMEOUT IB_RETRY_CNT \
    IB_USE_INLINE";

pub const MAX_CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
/// What a replay sets that to by itself, since it has a stream for each of the job's that communicates.
pub const DEFAULT_CONNECTIONS: &str = "32";

pub fn is_tuning(name: &str) -> bool {
    name == MAX_CONNECTIONS || name.strip_prefix("NCCL_").is_some_and(|rest| NCCL.split(' ').any(|known| known == rest))
}

/// Those of a process's settings that only tune the library.
pub fn of(settings: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let plain =
        |value: &str| value.len() < 256 && value.bytes().all(|c| c.is_ascii_alphanumeric() || b" _-^,;:".contains(&c));
    let tuning = settings.iter().filter(|(name, value)| is_tuning(name) && plain(value));
    tuning.map(|(name, value)| (name.clone(), value.clone())).collect()
}
