//! `/tmp/perf-PID.map`, in which a JIT compiler names the code that it has made.

use std::collections::{BTreeSet, HashMap};

use super::names::readable;
use super::sources::Sources;
use crate::base::input::{Head, path_to};

const LARGEST_MIB: usize = 256;

pub fn names(sources: &Sources, pid: u32, wanted: BTreeSet<u64>) -> HashMap<u64, String> {
    let path = format!("/tmp/perf-{pid}.map");
    let text = sources.written_by_guest(path.as_ref()).find_map(|file| {
        let head = Head::read(&path_to(&file), LARGEST_MIB).ok()?;
        head.text(encoding_rs::UTF_8, "a perf map").ok()
    });
    names_in(&text.unwrap_or_default(), wanted)
}

/// Each line has a start, a size and a name. Where they overlap, the later code has replaced the other.
fn names_in(text: &str, mut wanted: BTreeSet<u64>) -> HashMap<u64, String> {
    let mut names = HashMap::new();
    for (start, size, name) in text.split(['\r', '\n']).rev().filter_map(fields) {
        while let Some(&address) = wanted.range(start..start.saturating_add(size)).next() {
            wanted.remove(&address);
            names.insert(address, readable(name));
        }
    }
    names
}

fn fields(line: &str) -> Option<(u64, u64, &str)> {
    let mut rest = line;
    let mut number = || {
        let word;
        (word, rest) = rest.trim_start().split_once([' ', '\t'])?;
        let digits = (word.strip_prefix("0x").or(word.strip_prefix("0X"))).unwrap_or(word);
        u64::from_str_radix(digits, 16).ok()
    };
    Some((number()?, number()?, rest))
}

#[test]
fn the_latest_line_for_an_address_wins_however_it_is_spelled() {
    let text =
        "my map\r\n1000 100 old\r\n\r\n0X1080\t0x10   JS:*new app.js:1 \r\nffffffffffffffff 9 end";
    let names = names_in(text, [0x107f, 0x1080, 0x1090, 0x1100].into());
    let found = [0x107f, 0x1080, 0x1090, 0x1100].map(|it| names.get(&it).map(String::as_str));
    assert_eq!(
        found,
        [Some("old"), Some("JS:*new app.js:1"), Some("old"), None]
    );
}
