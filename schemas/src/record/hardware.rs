//! Records of what a rank's connections carried, and of the state of its host's GPU and network.

records! {
    /// What NCCL's proxy thread has moved over the network for one communicator, since that was created.
    Links {
        /// NCCL's id of the communicator, which is the same on all its ranks.
        comm_id: String,
        /// The process's rank within the communicator.
        seat: u32,
        ..
        /// Its connections that have been used.
        flows: Vec<Flow>,
        /// Whether none of them has moved for a second or more. Each channel then has a flow of its own.
        is_still: bool,
    }

    /// One direction between two ranks. NCCL moves an op's data in chunks, which its source calls steps.
    Flow {
        /// The sender's rank within the communicator.
        from: u32,
        /// The receiver's.
        to: u32,
        /// Whether these are the sender's counts, and not the receiver's.
        is_send: bool,
        ..
        /// The size of the chunks that were `posted` by a sender, or are `done` at a receiver.
        bytes: u64,
        /// For how long some chunk was `posted` and not `done`.
        busy_ns: u64,
        /// How many chunks were handed to the network, to send them or to receive them.
        posted: u64,
        /// How many of those the network has completed.
        done: u64,
        /// How many chunks wait outside the network: for it to take them from the sender, or for the receiver's GPU.
        held: u64,
        /// NCCL's channel. If absent, the counts are sums over all, and the time is the longest.
        channel: Option<u32>,
    }

    /// The state of the rank's GPU and of its host's network interfaces. Errors are those of the last two minutes or so
    /// in which the job moved, and all since.
    Health {
        ..
        /// The interfaces that were up when the recording began.
        nics: Vec<Nic>,
        /// The Xid errors that the driver has reported for the GPU.
        xids: Vec<u32>,
        /// How many ECC errors the GPU could not correct.
        ecc_errors: u64,
        /// For how long packets have waited in a transmit queue of the host's, by samples since the first `links` record.
        queued_ns: Option<u64>,
    }

    /// A network interface, or a port of an RDMA device.
    Nic {
        /// Such as `eth0` or `mlx5_0:1`.
        name: String,
        ..
        /// Whether it has no link now.
        is_down: bool,
        /// How many errors it has counted, losses of its link included.
        errors: u64,
        /// The rate of its link.
        mbit_per_s: Option<u64>,
    }
}

impl Flow {
    /// Joins each run of flows that differ only in their channels.
    pub fn over_channels(flows: &[Self]) -> Vec<Self> {
        let join = |flows: &[Self]| {
            let sum = |of: fn(&Self) -> u64| flows.iter().map(of).fold(0, u64::saturating_add);
            Self {
                bytes: sum(|it| it.bytes),
                busy_ns: flows.iter().map(|it| it.busy_ns).max().unwrap_or(0),
                posted: sum(|it| it.posted),
                done: sum(|it| it.done),
                held: sum(|it| it.held),
                channel: None,
                ..flows[0]
            }
        };
        flows.chunk_by(|a, b| (a.from, a.to, a.is_send) == (b.from, b.to, b.is_send)).map(join).collect()
    }
}
