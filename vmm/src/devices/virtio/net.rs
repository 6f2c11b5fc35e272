//! A network card (virtio 1.2, section 5.1).

use std::os::fd::{AsFd, BorrowedFd};

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

use super::buffers::Buffers;
use super::{BrokenQueue, Description, Device, Queues};
use crate::network::{GUEST_MAC, Link, MTU};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
/// It starts with flags, and ends with the number of buffers that a received frame has.
const HEADER_SIZE: usize = 12;

/// Frames on their way are no part of its state: a network may lose them.
pub struct Net {
    link: Link,
    /// The queues take turns at going first, since either may use up a turn.
    receives_first: bool,
}

impl Net {
    pub fn new(link: Link) -> Self {
        Self {
            link,
            receives_first: false,
        }
    }

    fn transmit(&mut self, queues: &mut Queues) -> Result<(), BrokenQueue> {
        loop {
            let (memory, mut is_sent) = (queues.memory, true);
            queues.drain(TRANSMIT, |chain| {
                let [mut frame, _] = Buffers::of(memory, chain)?;
                frame.copy_to(&mut [0; HEADER_SIZE]);
                is_sent = self.link.send(frame.size(), |copy| _ = frame.copy_to(copy));
                Ok(is_sent.then_some(0))
            })?;
            // If the link has cleared just now, nothing would wake us for the frame that is left.
            if !self.link.flush() || is_sent {
                return Ok(());
            }
        }
    }

    fn receive(&mut self, queues: &mut Queues) -> Result<(), BrokenQueue> {
        let has = |feature: u32| queues.features & 1 << feature != 0;
        let (may_merge, mut header) = (has(VIRTIO_NET_F_MRG_RXBUF), [0; HEADER_SIZE]);
        if has(VIRTIO_NET_F_GUEST_CSUM) {
            header[0] = VIRTIO_NET_HDR_F_DATA_VALID.to_le_bytes()[0];
        }
        self.link.wake();
        while self.link.receive(|frame| {
            queues.deliver(
                RECEIVE,
                HEADER_SIZE + frame.len(),
                may_merge,
                |count, room| {
                    header[HEADER_SIZE - 2..].copy_from_slice(&count.to_le_bytes());
                    room.copy_from(&header);
                    room.copy_from(frame);
                },
            )
        })? {}
        Ok(())
    }
}

impl Device for Net {
    fn describe(&self) -> Description {
        // passt passes on only a segment's data, so neither side needs its checksum.
        let features = [
            VIRTIO_NET_F_CSUM,
            VIRTIO_NET_F_GUEST_CSUM,
            VIRTIO_NET_F_MTU,
            VIRTIO_NET_F_MAC,
            VIRTIO_NET_F_MRG_RXBUF,
        ];
        let unused = [0; 4];
        Description {
            kind: VIRTIO_ID_NET,
            features: features.iter().map(|bit| 1 << bit).sum(),
            queue_count: 2,
            queue_size: 256,
            config: [&GUEST_MAC[..], &unused, &MTU.to_le_bytes()].concat(),
        }
    }

    fn serve(&mut self, queues: &mut Queues) -> Result<(), BrokenQueue> {
        self.receives_first ^= true;
        match self.receives_first {
            true => self.receive(queues).and_then(|()| self.transmit(queues)),
            false => self.transmit(queues).and_then(|()| self.receive(queues)),
        }
    }

    fn backend(&self) -> Option<BorrowedFd<'_>> {
        Some(self.link.as_fd())
    }

    fn is_congested(&self) -> bool {
        self.link.is_congested()
    }
}

#[cfg(test)]
#[path = "net_test.rs"]
mod tests;
