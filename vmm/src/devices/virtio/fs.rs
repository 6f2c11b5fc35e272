//! A shared directory (virtio 1.2, section 5.11). Its queues carry FUSE messages.

use fuse_backend_rs::api::filesystem::FileSystem as Files;
use fuse_backend_rs::api::server::Server;
use fuse_backend_rs::transport::{Reader, VirtioFsWriter};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use super::{BrokenQueue, Description, Device, Queues};

const TAG_SIZE: usize = 36;
/// One for urgent requests, and one for the rest.
const QUEUE_COUNT: usize = 2;

pub struct FileSystem<F: Files + Sync> {
    tag: Vec<u8>,
    server: Server<F>,
}

impl<F: Files + Sync> FileSystem<F> {
    /// The guest mounts it by `tag`.
    pub fn new(tag: &[u8], files: F) -> Self {
        Self {
            tag: tag.to_vec(),
            server: Server::new(files),
        }
    }
}

impl<F: Files + Send + Sync> Device for FileSystem<F> {
    fn describe(&self) -> Description {
        let request_queues = 1u32;
        let mut config = self.tag.clone();
        config.resize(TAG_SIZE, 0);
        config.extend(request_queues.to_le_bytes());
        Description {
            kind: VIRTIO_ID_FS,
            features: 0,
            queue_count: QUEUE_COUNT,
            queue_size: 256,
            config,
        }
    }

    fn serve(&mut self, queues: &mut Queues) -> Result<(), BrokenQueue> {
        let memory = queues.memory;
        (0..QUEUE_COUNT).try_for_each(|index| {
            queues.drain(index, |chain| {
                let request = Reader::from_descriptor_chain(memory, chain.clone());
                let (Ok(request), Ok(reply)) = (request, VirtioFsWriter::new(memory, chain)) else {
                    return Err(BrokenQueue::Request);
                };
                // A message that cannot be decoded gets an empty answer.
                let written = self
                    .server
                    .handle_message(request, reply.into(), None, None);
                Ok(Some(written.unwrap_or(0)))
            })
        })
    }
}
