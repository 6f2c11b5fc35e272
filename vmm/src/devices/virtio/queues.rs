//! A device's view of its queues during one turn of work.

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::BrokenQueue;
use super::buffers::Buffers;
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
            let Some(chain) = next_request(ring, memory)? else {
                break;
            };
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

    /// Has `fill` write a message of `size` bytes, and tells it into how many requests. Returns false
    /// if the message must wait. One that can never fit is dropped.
    pub fn deliver(
        &mut self,
        index: usize,
        size: usize,
        may_merge: bool,
        fill: impl FnOnce(u16, &mut Buffers),
    ) -> Result<bool, BrokenQueue> {
        let (ring, memory) = (&mut self.rings[index], self.memory);
        if !ring.ready() || self.allowance == 0 {
            return Ok(false);
        }
        let (first, most) = (ring.next_avail(), if may_merge { ring.size() } else { 1 });
        let (mut room, mut used, mut count) = (Buffers::default(), Vec::new(), 0);
        while room.size() < size {
            let chain = if count < most {
                next_request(ring, memory)?
            } else {
                None
            };
            let Some(chain) = chain else {
                ring.set_next_avail(first);
                self.allowance -= usize::from(count == most);
                return Ok(count == most);
            };
            let head = chain.head_index();
            let [_, writable] = Buffers::of(memory, chain)?;
            let length = writable.size().min(size - room.size());
            used.push((
                head,
                u32::try_from(length).map_err(|_| BrokenQueue::Request)?,
            ));
            room.append(writable);
            count += 1;
        }
        fill(count, &mut room);

        // The driver must see them all at once, and `add_used` publishes each.
        let last = used.pop().ok_or(BrokenQueue::Request)?;
        for (head, length) in used {
            let slot = u64::from(ring.next_used() % ring.size());
            let entry = GuestAddress(ring.used_ring().wrapping_add(4 + 8 * slot));
            (memory.write_obj([u32::from(head), length], entry))
                .map_err(|_| BrokenQueue::Request)?;
            ring.set_next_used(ring.next_used().wrapping_add(1));
        }
        ring.add_used(memory, last.0, last.1)?;
        self.allowance -= 1;
        // The ring has not counted the others, so it may miss the one that the driver waits for.
        self.interrupts_due |= u32::from(ring.needs_notification(memory)? || count > 1) << index;
        Ok(true)
    }

    pub fn end_turn(self) -> TurnEnd {
        TurnEnd {
            interrupts_due: self.interrupts_due,
            more_to_do: self.allowance == 0,
        }
    }
}

fn next_request<'a>(
    ring: &mut Queue,
    memory: &'a GuestRam,
) -> Result<Option<Chain<'a>>, BrokenQueue> {
    let next = ring.iter(memory)?.next();
    // A request that came in before notifications were on again would go unnoticed.
    match next.is_none() && ring.enable_notification(memory)? {
        true => Ok(ring.iter(memory)?.next()),
        false => Ok(next),
    }
}
