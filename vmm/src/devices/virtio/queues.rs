//! A device's view of its queues during one turn of work.

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};

use super::BrokenQueue;
use crate::hv::memory::GuestRam;

pub type Chain<'a> = DescriptorChain<&'a GuestRam>;

/// The requests that one turn may take. A driver that never stops must not keep the device from
/// being stopped.
const TURN_LENGTH: usize = 64;

pub struct Queues<'a> {
    pub memory: &'a GuestRam,
    /// The features that the driver accepted.
    pub features: u64,
    rings: &'a mut [Queue],
    allowance: usize,
    interrupts_due: u32,
}

pub struct TurnEnd {
    /// A bit for each queue.
    pub interrupts_due: u32,
    pub more_to_do: bool,
}

impl<'a> Queues<'a> {
    pub fn new(memory: &'a GuestRam, features: u64, rings: &'a mut [Queue]) -> Self {
        Self {
            memory,
            features,
            rings,
            allowance: TURN_LENGTH,
            interrupts_due: 0,
        }
    }

    /// Offers requests to `handle`, which returns how many bytes it wrote into each, or `None` to
    /// leave the request in the queue for a later turn.
    pub fn drain(
        &mut self,
        index: usize,
        mut handle: impl FnMut(Chain<'a>) -> Result<Option<usize>, BrokenQueue>,
    ) -> Result<(), BrokenQueue> {
        let (ring, memory) = (&mut self.rings[index], self.memory);
        let allowance_before = self.allowance;
        while ring.ready() && self.allowance > 0 {
            let mut next = ring.iter(memory)?.next();
            // A request that came in before notifications were on again would go unnoticed.
            if next.is_none() && ring.enable_notification(memory)? {
                next = ring.iter(memory)?.next();
            }
            let Some(chain) = next else { break };
            let head = chain.head_index();
            let Some(written) = handle(chain)? else {
                ring.go_to_previous_position();
                break;
            };
            let written = u32::try_from(written).map_err(|_| BrokenQueue::Request)?;
            ring.add_used(memory, head, written)?;
            self.allowance -= 1;
        }
        if self.allowance < allowance_before {
            self.interrupts_due |= u32::from(ring.needs_notification(memory)?) << index;
        }
        Ok(())
    }

    pub fn end_turn(self) -> TurnEnd {
        TurnEnd {
            interrupts_due: self.interrupts_due,
            more_to_do: self.allowance == 0,
        }
    }
}
