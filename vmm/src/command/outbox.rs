//! Sends messages on a socket from a thread of its own, so that nobody waits for a peer that has hung.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use pmcvm_protocol::frame::{Message, NO_COMMAND};

use crate::base::lock;

#[derive(Clone, Default)]
pub struct Outbox(Arc<(Mutex<Queue>, Condvar)>);

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    is_closed: bool,
}

impl Outbox {
    /// The thread ends when the outbox is closed and empty, or the peer has gone.
    pub fn new(socket: &UnixStream) -> io::Result<(Self, JoinHandle<()>)> {
        let (mut socket, outbox) = (socket.try_clone()?, Self::default());
        let its = outbox.clone();
        let thread = thread::Builder::new()
            .name("outbox".into())
            .spawn(move || {
                let mut bytes = Vec::new();
                while its.take_into(&mut bytes) && socket.write_all(&bytes).is_ok() {}
                its.close();
                _ = socket.shutdown(Shutdown::Write);
            })?;
        Ok((outbox, thread))
    }

    /// Returns how many bytes are waiting.
    pub fn send<'a>(&self, message: impl Message<'a>) -> usize {
        let mut queue = lock(&self.0.0);
        if !queue.is_closed {
            message.encode(NO_COMMAND, &mut queue.bytes);
            self.0.1.notify_one();
        }
        queue.bytes.len()
    }

    /// The peer reads an end after what is waiting.
    pub fn close(&self) {
        lock(&self.0.0).is_closed = true;
        self.0.1.notify_one();
    }

    /// Returns false at the end.
    fn take_into(&self, bytes: &mut Vec<u8>) -> bool {
        let queue =
            (self.0.1).wait_while(lock(&self.0.0), |it| it.bytes.is_empty() && !it.is_closed);
        bytes.clear();
        std::mem::swap(
            bytes,
            &mut queue.unwrap_or_else(PoisonError::into_inner).bytes,
        );
        !bytes.is_empty()
    }
}
