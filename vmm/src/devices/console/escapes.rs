//! Keys that are meant for pmcvm and not for the guest.

/// Ctrl-A, as in QEMU and screen. Ctrl-C belongs to the guest.
const ESCAPE: u8 = 0x01;

#[derive(Default)]
pub struct Escapes {
    is_escaped: bool,
}

impl Escapes {
    /// Returns what is for the guest, and whether Ctrl-A and `command` ended it.
    pub fn strip(&mut self, typed: &[u8], command: u8) -> (Vec<u8>, bool) {
        let mut bytes = Vec::new();
        for &byte in typed {
            match (std::mem::take(&mut self.is_escaped), byte) {
                (false, ESCAPE) => self.is_escaped = true,
                (true, _) if byte == command => return (bytes, true),
                (false, _) | (true, ESCAPE) => bytes.push(byte),
                (true, _) => bytes.extend([ESCAPE, byte]),
            }
        }
        (bytes, false)
    }
}

#[test]
fn only_the_command_is_taken_also_across_reads() {
    let mut escapes = Escapes::default();
    assert_eq!(
        escapes.strip(b"d\x01\x01d\x01x\x01", b'd'),
        (b"d\x01d\x01x".into(), false)
    );
    assert_eq!(escapes.strip(b"dlost", b'd'), (Vec::new(), true));
}
