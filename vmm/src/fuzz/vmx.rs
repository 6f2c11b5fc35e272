//! `.vmx` files.

use std::fmt::Write;

use anyhow::Result;
use arbitrary::Unstructured;
use serde_json::Value;

use super::{edits, file_of, hosts};
use crate::config::{Config, Sources};
use crate::machine::{MEMORY_MIB, VCPUS};

const GOOD: &str = r#".encoding = "UTF-8"
# A comment
displayName = "caf|C3|A9 |22one|22"
virtualHW.version = "19"
memsize = "2048"
numvcpus = 2
sched.cpu.affinity = "0,2-3"
evcCompatibilityMode = "FALSE"
vpmc.enable = "TRUE"
vpmc.freezeMode = "guest"
vpmc.model = "auto"
vpmc.backend = "perf"
vpmc.numGenCtrs = "4"
vpmc.events = "r01c4,cycles"
vpmc.unavailable = "hide"
vpmc.strict = "FALSE"
boot.kernel = "/boot/vmlinuz"
boot.args = "quiet" # Another
boot.from = "disk"
firmware = "efi"
scsi0.present = "TRUE"
scsi0:0.present = "TRUE"
scsi0:0.fileName = "disk.vmdk"
ide1:0.deviceType = "cdrom-image"
ide1:0.fileName = "tools.iso"
ethernet0.present = "TRUE"
"#;
const VOCABULARY: &str = "TRUE false hybrid vcpu host intel amd clock kvm mark all portable \
    instructions r0x3c iso disk |00 |0A |7C |E3|81 # = - , Shift_JIS GBK ISO-2022-JP UTF-16";

pub fn settings(input: &mut Unstructured) -> Result<()> {
    let config = load(&edits::text(GOOD, VOCABULARY, input)?)?;
    assert!(MEMORY_MIB.contains(&config.memory_mib) && VCPUS.contains(&config.vcpus));
    assert!(config.affinity.is_sorted_by(|a, b| a < b));

    // What `pmcvm config` shows, written out again as Windows would, means the same.
    let mut again = String::from("\u{feff}");
    for (key, value) in config.effective() {
        let value = match value {
            Value::Null => continue,
            Value::String(text) => text,
            other => other.to_string(),
        };
        let is_hard_disk = |slot: &&str| config.disks.iter().any(|disk| disk.slot == *slot);
        if let Some(slot) = key.strip_suffix(".fileName").filter(is_hard_disk) {
            write!(again, "{slot}.deviceType = disk\r\n")?;
        }
        let escaped = String::from_iter(value.bytes().map(|byte| format!("|{byte:02X}")));
        write!(again, "{key} = \"{escaped}\"\r\n")?;
    }
    let utf_16 = Vec::from_iter(again.encode_utf16().flat_map(u16::to_le_bytes));
    // A flaw in `firmware` is kept for later, and shows as no value.
    config.boot.firmware.clone().map_err(anyhow::Error::msg)?;
    assert_eq!(load(&utf_16).unwrap().effective(), config.effective());

    for host in hosts::fleet() {
        hosts::try_out(host, config.counters.as_ref());
    }
    Ok(())
}

fn load(contents: &[u8]) -> Result<Config> {
    let (_file, path) = file_of(contents);
    Config::new(&Sources::read(&path)?)
}
