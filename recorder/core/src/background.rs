//! Tells the threads that do the job's work from those that run beside it, such as a heartbeat or a listener.
//!
//! The work is done by the threads that train. Where none does, it is done by the main thread, by those that use the
//! default group, and by a thread that is alone in issuing ops. Whoever shares a group with these has a part in it.

use commtrace_schemas::ThreadId;

use crate::recorder::State;

impl State {
    /// Decides anew which threads and groups are in the background, and writes what has changed.
    pub fn sort_threads(&mut self) {
        let threads = &mut self.threads.states;
        if threads.len() == 1 {
            return;
        }
        let head = |thread: ThreadId| threads[thread.index()].record.caller.unwrap_or(thread).index();
        let mut works = Vec::from_iter(threads.iter().map(|thread| thread.trains));
        if !threads.iter().any(|thread| thread.trains && thread.ops > 0) {
            let of_default = self.groups.iter().filter(|it| it.record.description.as_deref() == Some("default_pg"));
            of_default.flat_map(|group| &group.issuers).for_each(|&thread| works[head(thread)] = true);
            let issuers = Vec::from_iter(threads.iter().filter(|thread| thread.ops > 0));
            if let [only] = issuers[..] {
                // A listener is still in its first op.
                works[head(only.record.id)] |= only.ops > 1;
            }
            works[0] = true;
        }
        let leaders = works.clone();
        for group in self.groups.iter().filter(|group| group.issuers.iter().any(|&thread| leaders[head(thread)])) {
            group.issuers.iter().for_each(|&thread| works[head(thread)] = true);
        }
        for group in &mut self.groups {
            group.is_in_background = !group.issuers.is_empty() && group.issuers.iter().all(|&it| !works[head(it)]);
        }
        let is_beside = |id: ThreadId| !works[head(id)] && threads[id.index()].ops > 0;
        let sorted = Vec::from_iter(threads.iter().map(|thread| (thread.ops > 0).then(|| is_beside(thread.record.id))));
        for (thread, background) in threads.iter_mut().zip(sorted).filter_map(|(thread, it)| Some((thread, it?))) {
            if std::mem::replace(&mut thread.record.background, background) != background {
                self.log.define(thread.record.clone());
            }
        }
    }

    /// When a thread that is not in the background last entered or left a call.
    pub fn worked_ns(&self) -> u64 {
        let threads = self.threads.states.iter();
        match threads.clone().any(|thread| thread.record.background) {
            true => threads.filter(|it| !it.record.background).map(|it| it.moved_ns).max().unwrap_or(0),
            false => self.log.moved_ns,
        }
    }
}
