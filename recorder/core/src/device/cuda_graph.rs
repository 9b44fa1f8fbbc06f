//! A copy of a CUDA graph, with event nodes in it.

use std::ptr::null_mut;
use std::sync::Mutex;

use cudarc::driver::sys::{self, CUevent_flags, CUgraph, CUgraphExec, CUgraphNode};

use super::cuda::{Context, ok};
use super::{Event, GraphCopy, Stream};
use crate::lock;

/// `CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY`, as torch has it.
const USE_NODE_PRIORITY: u64 = 8;
/// With less memory free on the device, the job may need what a copy would take.
const LEAST_FREE_BYTES: usize = 512 << 20;

pub(super) struct CudaGraph {
    context: Context,
    /// The graph until it is instantiated, and what comes of that. Each is 0 where there is none.
    handles: Mutex<[usize; 2]>,
    nodes: usize,
    /// By point, and last the one that follows each launch.
    events: Vec<Option<Event>>,
}

impl CudaGraph {
    /// The driver refuses a graph that allocates memory or has conditional nodes.
    ///
    /// # Safety
    ///
    /// `graph` must be a live graph of this context, which has all the nodes of `points` and does not change meanwhile.
    pub unsafe fn copy(context: Context, graph: CUgraph, points: &[&[usize]]) -> Option<Self> {
        let mut this = Self { context, handles: Mutex::default(), nodes: 0, events: Vec::new() };
        // SAFETY: the caller vouches for the originals, the copy belongs to `this`, and each call writes to locals.
        context.run(|| unsafe {
            let mut copy = null_mut();
            ok(sys::cuGraphClone(&mut copy, graph))?;
            lock(&this.handles)[0] = copy as usize;
            let find = |&node: &usize| {
                let mut found = null_mut();
                ok(sys::cuGraphNodeFindInClone(&mut found, node as _, copy)).map(|()| found)
            };
            let points: Vec<Vec<_>> = points.iter().map(|it| it.iter().map(find).collect()).collect::<Option<_>>()?;
            let followers = Vec::from_iter(points.iter().map(|nodes| common_followers(nodes)));
            for (nodes, followers) in points.iter().zip(followers) {
                this.events.push(if nodes.is_empty() { None } else { Some(new_event()?) });
                if let Some(&Some(event)) = this.events.last() {
                    insert(copy, event, nodes, &followers)?;
                }
            }
            this.events.push(Some(new_event()?));
            ok(sys::cuGraphGetNodes(copy, null_mut(), &mut this.nodes))
        })?;
        Some(this)
    }

    fn end(&self) -> Option<sys::CUevent> {
        self.events.last()?.map(|event| event.0 as _)
    }
}

fn new_event() -> Option<Event> {
    let mut event = null_mut();
    // SAFETY: the pointer is to a local.
    ok(unsafe { sys::cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DEFAULT as u32) })
        .map(|()| Event(event as usize))
}

/// The nodes that wait for all of `nodes`. None is given if an edge is of a special kind, as for a kernel that starts
/// early. Such edges then stay as they are.
///
/// # Safety
///
/// The nodes must be live.
unsafe fn common_followers(nodes: &[CUgraphNode]) -> Vec<CUgraphNode> {
    // SAFETY: the vector has room for as many as the call is told.
    let followers = |&node: &CUgraphNode| unsafe {
        let mut count = 0;
        ok(sys::cuGraphNodeGetDependentNodes(node, null_mut(), &mut count)).filter(|()| count > 0)?;
        let mut found = vec![null_mut(); count];
        ok(sys::cuGraphNodeGetDependentNodes(node, found.as_mut_ptr(), &mut count)).map(|()| found)
    };
    let common = |all: Vec<_>, more: Vec<_>| all.into_iter().filter(|node| more.contains(node)).collect();
    nodes.iter().map(|node| followers(node).unwrap_or_default()).reduce(common).unwrap_or_default()
}

/// Puts an event between two sets of nodes, so that a chain stays a chain, which the driver runs fastest.
///
/// # Safety
///
/// The handles must be live, and the nodes those of `graph`.
unsafe fn insert(graph: CUgraph, event: Event, before: &[CUgraphNode], after: &[CUgraphNode]) -> Option<()> {
    let mut node = null_mut();
    // SAFETY: each pointer is to as many nodes as the call is told.
    unsafe {
        ok(sys::cuGraphAddEventRecordNode(&mut node, graph, before.as_ptr(), before.len(), event.0 as _))?;
        for follower in after {
            ok(sys::cuGraphAddDependencies(graph, &node, follower, 1))?;
            // Another event may have replaced the edge already.
            before.iter().for_each(|leader| _ = sys::cuGraphRemoveDependencies(graph, leader, follower, 1));
        }
    }
    Some(())
}

impl GraphCopy for CudaGraph {
    fn nodes(&self) -> usize {
        self.nodes
    }

    fn event(&self, point: usize) -> Option<Event> {
        self.events[point]
    }

    fn instantiate(&self, stream: Stream) -> Option<usize> {
        let [graph, launchable] = &mut *lock(&self.handles);
        let (graph, mut made) = (Some(std::mem::take(graph)).filter(|&it| it != 0)? as CUgraph, null_mut());
        // SAFETY: the graph has just been taken out of `self`, the stream is live, and the pointers are to locals.
        self.context.run(|| unsafe {
            let (mut free, mut total) = (0, 0);
            let has_room = ok(sys::cuMemGetInfo_v2(&mut free, &mut total)).filter(|()| free >= LEAST_FREE_BYTES);
            let result =
                has_room.and_then(|()| ok(sys::cuGraphInstantiateWithFlags(&mut made, graph, USE_NODE_PRIORITY)));
            let _ = sys::cuGraphDestroy(graph);
            *launchable = result.map(|()| made as usize)?;
            ok(sys::cuGraphUpload(made, stream.handle as _)).map(|()| *launchable)
        })
    }

    fn mark_end(&self, stream: Stream) {
        // SAFETY: the event is this value's, and the stream is live.
        self.context.run(|| ok(unsafe { sys::cuEventRecord(self.end()?, stream.handle as _) }));
    }

    fn hold(&self, stream: Stream) {
        // SAFETY: the event is this value's, and the stream is live.
        self.context.run(|| ok(unsafe { sys::cuStreamWaitEvent(stream.handle as _, self.end()?, 0) }));
    }

    fn destroy(&self) {
        let [graph, launchable] = std::mem::take(&mut *lock(&self.handles));
        // SAFETY: both have just been taken out of `self`. The driver frees one that is running when it ends.
        self.context.run(|| unsafe {
            (launchable != 0).then(|| sys::cuGraphExecDestroy(launchable as CUgraphExec));
            (graph != 0).then(|| sys::cuGraphDestroy(graph as CUgraph))
        });
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        self.destroy();
        self.context.run(|| {
            // SAFETY: nothing else has these events. The driver frees one that is pending when it is reached.
            self.events.iter().flatten().for_each(|event| _ = unsafe { sys::cuEventDestroy_v2(event.0 as _) });
            Some(())
        });
    }
}
