//! The way into Python.

use std::thread::Scope;

use serde::de::DeserializeOwned;

pub(super) type Result<T> = std::result::Result<T, String>;

/// A rank's object in `commtrace._replay`. Any thread may call it, and an error is an exception's message.
pub trait Bridge: Sync {
    /// Calls a method that takes whole numbers, and returns one or nothing.
    fn call(&self, method: &str, arguments: &[u64]) -> Result<Option<u64>>;
    /// Calls a method that takes JSON and returns JSON.
    fn ask(&self, method: &str, question: &str) -> Result<String>;
    /// Runs `body` with a state for this thread, which Python would otherwise make anew for each call.
    fn attached(&self, body: Box<dyn FnOnce() + Send + '_>);
}

impl dyn Bridge + '_ {
    pub(super) fn run<const N: usize>(&self, method: &str, arguments: [u64; N]) -> Result<()> {
        self.call(method, &arguments).map(drop)
    }

    pub(super) fn get<T: DeserializeOwned>(&self, method: &str, question: &serde_json::Value) -> Result<T> {
        let answer = self.ask(method, &question.to_string())?;
        serde_json::from_str(&answer).map_err(|error| format!("the answer to {method} cannot be read: {error}"))
    }

    /// Starts a thread that is bound to the rank's device, and gives `body` the outcome of that.
    pub(super) fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        body: impl FnOnce(Result<()>) + Send + 'scope,
    ) {
        scope.spawn(move || self.attached(Box::new(move || body(self.run("bind", [])))));
    }
}
