//! The serial console on a socket, beside wherever else it goes.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, Weak};
use std::thread;

use super::{MOST_BACKLOG, RETRY_INTERVAL, Tail};
use crate::base::lock;
use crate::devices::serial::SerialPort;

#[derive(Clone)]
pub struct Remote {
    pub port: Weak<Mutex<SerialPort>>,
    pub tail: Tail,
}

impl Remote {
    /// Returns when the peer has sent its last. Output goes on for as long as it listens.
    pub fn serve(&self, mut connection: &UnixStream, is_typed: bool) -> io::Result<()> {
        let (follower, mut output) = (self.tail.follow(), connection.try_clone()?);
        thread::Builder::new()
            .name("console".into())
            .spawn(move || {
                // The whole of it is moved here, so that its end is this thread's.
                let follower = follower;
                while let Ok(first) = follower.bytes.recv() {
                    let bytes = [first]
                        .into_iter()
                        .chain(follower.bytes.try_iter().take(4096));
                    if output.write_all(&Vec::from_iter(bytes)).is_err() {
                        break;
                    }
                }
            })?;
        let mut buffer = [0; 4096];
        while let count @ 1.. = connection.read(&mut buffer)? {
            while !self.try_to_send(&buffer[..count], is_typed) {
                thread::sleep(RETRY_INTERVAL);
            }
        }
        Ok(())
    }

    fn try_to_send(&self, bytes: &[u8], is_typed: bool) -> bool {
        let Some(port) = self.port.upgrade() else {
            return true;
        };
        let mut port = lock(&port);
        if is_typed {
            port.serve_pollers();
        }
        let has_room = port.backlog() < MOST_BACKLOG;
        if has_room {
            port.send_to_guest(bytes);
        }
        has_room
    }
}
