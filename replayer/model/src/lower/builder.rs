//! Collects a program's lines. It leaves out marks and waits that would change nothing, and packs marks into few slots.

use commtrace_schemas::{GraphId, Rank, StreamId};
use rustc_hash::FxHashMap;

use crate::{CallId, CommId, Instr, LaneId, Launch, LaunchId, Line, MarkId, Program, QueueId};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Queue {
    /// One of the job's streams.
    Stream(StreamId),
    /// A communicator's stream.
    Comm(CommId),
    /// Where gloo runs a communicator's ops. A device sync does not wait for it.
    Host(CommId),
}

/// A point in a queue.
#[derive(Clone, Copy)]
pub(super) struct Point {
    mark: MarkId,
    queue: QueueId,
    /// How much the queue had been given by then.
    filled: u64,
    lane: LaneId,
    /// How many lines that lane had once the mark was set.
    lines: u32,
}

#[derive(Default)]
pub(super) struct Builder {
    lanes: Vec<Vec<Line>>,
    launches: Vec<Launch>,
    lane: LaneId,
    call: Option<CallId>,
    /// The flag is set for a graph's branches, which are queues apart from the streams that they were captured on.
    queue_ids: FxHashMap<(LaneId, Queue, bool), QueueId>,
    /// The last of those outside a graph that was a communicator's, and the last that was a stream.
    recent: [Option<(LaneId, Queue, QueueId)>; 2],
    graph: Option<OpenGraph>,
    /// For each queue, how much it has been given, and its latest point.
    queues: Vec<(u64, Option<Point>)>,
    /// How far into a queue each lane's host has already waited, and each queue.
    host_waited: FxHashMap<(LaneId, QueueId), u64>,
    queue_waited: FxHashMap<(QueueId, QueueId), u64>,
    /// For each mark: whether another lane waits for it, and else the last line that does.
    uses: Vec<Use>,
}

struct OpenGraph {
    id: GraphId,
    origin: Queue,
    /// The line of its [`Instr::Graph`].
    line: usize,
    /// Its first mark, from which each branch starts.
    start: Point,
    branches: Vec<Queue>,
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    None,
    Until(u32),
    AcrossLanes,
}

impl Builder {
    pub fn new() -> Self {
        Self { lanes: vec![Vec::new()], ..Self::default() }
    }

    /// Says whose the next lines are.
    pub fn begin(&mut self, lane: LaneId, call: Option<CallId>) {
        (self.lane, self.call) = (lane, call);
        if lane.index() >= self.lanes.len() {
            self.lanes.resize(lane.index() + 1, Vec::new());
        }
    }

    /// Makes sure that the call has a line.
    pub fn end(&mut self) {
        if self.lanes[self.lane.index()].last().is_none_or(|line| line.call != self.call) {
            self.emit(Instr::Pass);
        }
    }

    pub fn lane(&self) -> LaneId {
        self.lane
    }

    pub fn lines(&self) -> u32 {
        self.lanes[self.lane.index()].len() as u32
    }

    #[inline]
    pub fn emit(&mut self, instr: Instr) {
        self.lanes[self.lane.index()].push(Line { call: self.call, instr });
    }

    pub fn after(&mut self, lane: LaneId, lines: u32) {
        if lane != self.lane {
            self.emit(Instr::After(lane, lines));
        }
    }

    pub fn launch(&mut self, queue: Queue, launch: impl FnOnce(QueueId) -> Launch) -> LaunchId {
        let (id, queue) = (LaunchId::new(self.launches.len()), self.queue_id(queue));
        self.launches.push(launch(queue));
        self.queues[queue.index()].0 += 1;
        self.emit(Instr::Launch(id));
        id
    }

    pub fn compute(&mut self, stream: StreamId, ns: u64) {
        let queue = self.queue_id(Queue::Stream(stream));
        self.queues[queue.index()].0 += 1;
        self.emit(Instr::Compute(queue, stream, ns));
    }

    /// Makes this lane wait until another has run all the lines that it has so far.
    pub fn follow(&mut self, lane: LaneId) {
        self.after(lane, self.lanes[lane.index()].len() as u32);
    }

    pub fn begin_graph(&mut self, id: GraphId, stream: StreamId) {
        let (origin, line) = (Queue::Stream(stream), self.lines() as usize);
        self.emit(Instr::Pass);
        let start = self.fresh_mark(origin);
        self.graph = Some(OpenGraph { id, origin, line, start, branches: Vec::new() });
    }

    /// Joins the graph's branches. Returns the point that later lines must use for any point within it.
    pub fn end_graph(&mut self) -> Option<Point> {
        let graph = self.graph.as_ref()?;
        let (id, origin, line) = (graph.id, graph.origin, graph.line);
        for branch in graph.branches.clone() {
            let end = self.mark(branch);
            self.hold(origin, end);
        }
        self.graph = None;
        let instr = Instr::Graph(id, self.queue_id(origin), self.lines() - line as u32 - 1);
        self.lanes[self.lane.index()][line].instr = instr;
        Some(self.fresh_mark(origin))
    }

    fn fresh_mark(&mut self, queue: Queue) -> Point {
        let id = self.queue_id(queue);
        self.queues[id.index()].0 += 1;
        self.mark(queue)
    }

    /// The point that a queue has been filled to.
    #[inline]
    pub fn mark(&mut self, queue: Queue) -> Point {
        let queue = self.queue_id(queue);
        let (filled, latest) = self.queues[queue.index()];
        latest.filter(|point| point.filled == filled).unwrap_or_else(|| {
            let mark = MarkId::new(self.uses.len());
            self.uses.push(Use::None);
            self.emit(Instr::Mark(mark, queue));
            let point = Point { mark, queue, filled, lane: self.lane, lines: self.lines() };
            *self.queues[queue.index()].1.insert(point)
        })
    }

    /// Makes a queue wait for a point.
    #[inline]
    pub fn hold(&mut self, queue: Queue, point: Point) {
        let queue = self.queue_id(queue);
        // A graph cannot wait for what was queued outside it.
        let is_outside = self.graph.as_ref().is_some_and(|graph| point.mark < graph.start.mark);
        if queue != point.queue && !is_outside && self.wait(Some(queue), point, Instr::Await(point.mark, queue)) {
            self.queues[queue.index()].0 += 1;
        }
    }

    /// Makes the host wait for a point.
    pub fn block(&mut self, point: Point) {
        self.wait(None, point, Instr::Block(point.mark));
    }

    /// This lane's queues on the device.
    pub fn device_queues(&self) -> Vec<Queue> {
        let is_mine = |&(lane, queue, is_branch): &(LaneId, Queue, bool)| {
            lane == self.lane && !is_branch && !matches!(queue, Queue::Host(_))
        };
        let mine = self.queue_ids.iter().filter(|(key, _)| is_mine(key));
        let mut queues: Vec<_> = mine.map(|(&(_, queue, _), &id)| (id, queue)).collect();
        queues.sort_by_key(|&(id, _)| id);
        queues.into_iter().map(|(_, queue)| queue).collect()
    }

    pub fn finish(mut self, rank: Rank, priority: impl Fn(Queue) -> i32) -> Program {
        let (mut slots, mut count) = (vec![MarkId(0); self.uses.len()], 0);
        for lane in &mut self.lanes {
            let mut free = Vec::new();
            for (index, line) in (0..).zip(lane) {
                match line.instr {
                    Instr::Mark(mark, _) if self.uses[mark.index()] == Use::None => line.instr = Instr::Pass,
                    Instr::Mark(mark, _) => {
                        let reusable = self.uses[mark.index()] != Use::AcrossLanes;
                        slots[mark.index()] = free.pop_if(|_| reusable).unwrap_or_else(|| {
                            count += 1;
                            MarkId::new(count - 1)
                        });
                    }
                    Instr::Await(mark, _) | Instr::Block(mark) if self.uses[mark.index()] == Use::Until(index) => {
                        free.push(slots[mark.index()]);
                    }
                    _ => {}
                }
            }
        }
        for line in self.lanes.iter_mut().flatten() {
            if let Instr::Mark(mark, _) | Instr::Await(mark, _) | Instr::Block(mark) = &mut line.instr {
                *mark = slots[mark.index()];
            }
        }
        let streams = self.queue_ids.iter().filter(|((_, queue, _), _)| matches!(queue, Queue::Stream(_)));
        let mut job_streams: Vec<_> = streams.map(|(_, &id)| id).collect();
        job_streams.sort_unstable();
        let mut priorities = vec![0; self.queues.len()];
        self.queue_ids.iter().for_each(|(&(_, queue, _), id)| priorities[id.index()] = priority(queue));
        self.launches.shrink_to_fit();
        Program {
            rank,
            lanes: self.lanes,
            launches: self.launches,
            queues: self.queues.len(),
            job_streams,
            priorities,
            marks: count,
        }
    }

    /// Emits `instr` and returns true, unless the waiter is already known to be past the point.
    fn wait(&mut self, waiter: Option<QueueId>, point: Point, instr: Instr) -> bool {
        let by_host = self.host_waited.entry((self.lane, point.queue)).or_default();
        if *by_host >= point.filled {
            return false;
        }
        let reached = waiter.map_or(by_host, |queue| self.queue_waited.entry((queue, point.queue)).or_default());
        if *reached >= point.filled {
            return false;
        }
        *reached = point.filled;
        self.after(point.lane, point.lines);
        let shared = point.lane != self.lane || self.uses[point.mark.index()] == Use::AcrossLanes;
        self.uses[point.mark.index()] = if shared { Use::AcrossLanes } else { Use::Until(self.lines()) };
        self.emit(instr);
        true
    }

    /// Most calls use the same two queues as the call before.
    #[inline]
    fn queue_id(&mut self, queue: Queue) -> QueueId {
        let slot = usize::from(matches!(queue, Queue::Stream(_)));
        match self.recent[slot] {
            _ if self.graph.is_some() => self.look_up(queue),
            Some((lane, recent, id)) if (lane, recent) == (self.lane, queue) => id,
            _ => {
                let id = self.look_up(queue);
                self.recent[slot].insert((self.lane, queue, id)).2
            }
        }
    }

    fn look_up(&mut self, queue: Queue) -> QueueId {
        let is_branch = self.graph.as_ref().is_some_and(|graph| graph.origin != queue);
        let id = *self.queue_ids.entry((self.lane, queue, is_branch)).or_insert_with(|| {
            self.queues.push((0, None));
            QueueId::new(self.queues.len() - 1)
        });
        if let Some(graph) = self.graph.as_mut().filter(|graph| is_branch && !graph.branches.contains(&queue)) {
            graph.branches.push(queue);
            let start = graph.start;
            self.hold(queue, start);
        }
        id
    }
}
