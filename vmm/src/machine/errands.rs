//! Brief work on the vCPUs' own threads that neither stops the guest nor freezes its counters.

use std::sync::Arc;

use anyhow::Result;

use super::remote::{Crew, Order, Parked, collect};

/// It works whether the machine runs or is paused, and while another thread has the remote.
#[derive(Clone)]
pub struct Errands(pub(super) Arc<Crew>);

impl Errands {
    pub fn on_each<T: Send + 'static>(
        &self,
        work: impl Fn(Parked) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let answers = self.0.give(Order::Errand, self.0.0.len(), work);
        self.0.kick();
        collect(answers)
    }

    /// Does not wait.
    pub fn send(&self, work: fn(Parked)) {
        let work = move |vcpu: Parked| {
            work(vcpu);
            Ok(())
        };
        self.0.give(Order::Errand, self.0.0.len(), work);
        self.0.kick();
    }
}
