use std::time::{Duration, SystemTime};

use super::*;
use crate::block::{Access, Allowed};

#[test]
fn a_disk_that_another_has_written_to_is_not_taken_back() {
    let image = tempfile::NamedTempFile::new().unwrap();
    image.as_file().set_len(4096).unwrap();
    let long_ago = SystemTime::now() - Duration::from_secs(60);
    image.as_file().set_modified(long_ago).unwrap();
    let mut disks = Disks::new(vec![Arc::new(
        Disk::open(image.path(), Access::Write, &Allowed::default()).unwrap(),
    )]);
    let known = disks.times();
    disks.unlock();
    disks.lock().unwrap();

    disks.unlock();
    let other = Disk::open(image.path(), Access::Write, &Allowed::default()).unwrap();
    assert!(format!("{:#}", disks.lock().unwrap_err()).contains("in use"));
    other.write_at(&[1; 512], 0).unwrap();
    other.unlock();
    for _ in 0..2 {
        let refusal = disks.lock().unwrap_err().to_string();
        assert!(refusal.contains("has been modified"), "{refusal}");
    }
    assert_eq!(disks.times(), known);
    other.lock().unwrap();
}
