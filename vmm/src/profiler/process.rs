//! The VM's process, as the host's `/proc` shows it.

use std::fs;
use std::ops::Range;

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Footprint {
    pub resident: u64,
    pub swapped: u64,
}

pub fn footprint(pid: u32, guest: &[Range<u64>]) -> Option<Footprint> {
    let maps = fs::read(format!("/proc/{pid}/smaps")).ok()?;
    footprint_in(&String::from_utf8_lossy(&maps), guest)
}

fn footprint_in(maps: &str, guest: &[Range<u64>]) -> Option<Footprint> {
    let (mut sum, mut is_guests) = (None::<Footprint>, false);
    for line in maps.lines() {
        let (first, rest) = line.split_once(' ')?;
        let bytes = || Some(rest.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024);
        match first {
            "Rss:" if is_guests => sum.get_or_insert_default().resident += bytes()?,
            "Swap:" if is_guests => sum.get_or_insert_default().swapped += bytes()?,
            _ if first.ends_with(':') => {}
            _ => {
                let start = u64::from_str_radix(first.split_once('-')?.0, 16).ok()?;
                is_guests = guest.iter().any(|range| range.contains(&start));
            }
        }
    }
    sum
}

/// The minor and the major faults of all its threads.
pub fn faults(pid: u32) -> Option<[u64; 2]> {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = status.rsplit_once(')')?.1.split_whitespace().collect();
    Some([fields.get(7)?.parse().ok()?, fields.get(9)?.parse().ok()?])
}

/// The threads that serve devices and streams.
pub fn serving_threads(pid: u32) -> std::io::Result<Vec<i32>> {
    threads(pid, |name| !name.starts_with("vcpu"))
}

/// Those, and the vCPUs.
pub fn working_threads(pid: u32) -> std::io::Result<Vec<i32>> {
    threads(pid, |_| true)
}

/// Never those that answer us.
fn threads(pid: u32, is_wanted: fn(&str) -> bool) -> std::io::Result<Vec<i32>> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))?.filter_map(|entry| {
        let entry = entry.ok()?;
        let name = fs::read_to_string(entry.path().join("comm")).ok()?;
        let counts = is_wanted(&name) && name.trim_end() != "control";
        entry.file_name().to_str()?.parse().ok().filter(|_| counts)
    });
    Ok(threads.collect())
}

#[cfg(test)]
#[path = "process_test.rs"]
mod tests;
