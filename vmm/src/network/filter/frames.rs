//! Frames for tests, with their numbers restated from the RFCs.

pub const GUEST: [u8; 4] = [10, 0, 2, 15];
pub const GATEWAY: [u8; 4] = [10, 0, 2, 2];

pub fn ethernet(kind: u16, payload: &[u8]) -> Vec<u8> {
    [&[2; 12], &kind.to_be_bytes()[..], payload].concat()
}

pub fn ipv4(from: [u8; 4], to: [u8; 4], protocol: u8, payload: &[u8]) -> Vec<u8> {
    let [high, low] = u16::try_from(20 + payload.len()).unwrap().to_be_bytes();
    let start = [0x45, 0, high, low, 0, 0, 0x40, 0, 64, protocol, 0, 0];
    ethernet(0x0800, &[&start[..], &from, &to, payload].concat())
}

pub fn udp(from: ([u8; 4], u16), to: ([u8; 4], u16)) -> Vec<u8> {
    let header = [from.1, to.1, 8, 0].map(u16::to_be_bytes);
    ipv4(from.0, to.0, 17, header.as_flattened())
}

pub fn tcp(from: ([u8; 4], u16), to: ([u8; 4], u16), flags: u8) -> Vec<u8> {
    let header = [
        from.1,
        to.1,
        0,
        1,
        0,
        0,
        0x5000 | u16::from(flags),
        0xffff,
        0,
        0,
    ];
    ipv4(from.0, to.0, 6, header.map(u16::to_be_bytes).as_flattened())
}
