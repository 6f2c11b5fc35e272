//! The end of the guest's console, kept for when the guest fails and for `pmcvm console`.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::base::lock;

const KEPT_BYTES: usize = 16 * 1024;
/// A follower that is further behind misses some, so that it never holds up the guest.
const MOST_UNREAD: usize = 64 * 1024;
const LONGEST_WAIT_FOR_FOLLOWER: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
pub struct Tail(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    kept: VecDeque<u8>,
    /// Each with a channel that closes when it has gone.
    followers: Vec<(SyncSender<u8>, Receiver<()>)>,
}

pub struct Follower {
    pub bytes: Receiver<u8>,
    _present: mpsc::Sender<()>,
}

impl Tail {
    /// A console that writes to `output`, and whose end is kept here.
    pub fn behind<W: Write>(&self, output: W) -> impl Write + use<W> {
        Tee(self.clone(), output)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(lock(&self.0).kept.make_contiguous()).replace('\r', "")
    }

    /// It gets what has been kept, and then all that is written.
    pub fn follow(&self) -> Follower {
        let ((sender, bytes), (present, gone)) = (mpsc::sync_channel(MOST_UNREAD), mpsc::channel());
        let mut shared = lock(&self.0);
        shared
            .kept
            .iter()
            .for_each(|&byte| _ = sender.try_send(byte));
        shared
            .followers
            .retain(|(_, gone)| gone.try_recv() == Err(mpsc::TryRecvError::Empty));
        shared.followers.push((sender, gone));
        Follower {
            bytes,
            _present: present,
        }
    }

    /// Gives the followers a moment to pass on the guest's last words.
    pub fn close(&self) {
        let followers = std::mem::take(&mut lock(&self.0).followers);
        for (sender, gone) in followers {
            drop(sender);
            _ = gone.recv_timeout(LONGEST_WAIT_FOR_FOLLOWER);
        }
    }
}

struct Tee<W>(Tail, W);

impl<W: Write> Write for Tee<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = &bytes[..self.1.write(bytes)?];
        let Shared { kept, followers } = &mut *lock(&self.0.0);
        kept.extend(written);
        kept.drain(..kept.len().saturating_sub(KEPT_BYTES));
        for &byte in written {
            followers.retain(|(it, _)| it.try_send(byte) != Err(TrySendError::Disconnected(byte)));
        }
        Ok(written.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

#[test]
fn a_follower_gets_the_recent_output_and_never_holds_up_the_writer() {
    let tail = Tail::default();
    let mut console = tail.behind(io::sink());
    console.write_all(&[b'.'; KEPT_BYTES]).unwrap();
    console.write_all(b"before").unwrap();
    let follower = tail.follow();
    console.write_all(b" after").unwrap();
    let seen = Vec::from_iter(follower.bytes.try_iter());
    assert!(seen.len() == KEPT_BYTES + 6 && seen.ends_with(b".before after"));
    console.write_all(&[b'.'; 2 * MOST_UNREAD]).unwrap();
    assert_eq!(follower.bytes.try_iter().count(), MOST_UNREAD);
}
