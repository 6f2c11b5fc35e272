use std::net::Ipv6Addr;

use super::Filter;
use super::frames::*;

const SYN: u8 = 0x02;
const ACK: u8 = 0x10;
const ELSEWHERE: [u8; 4] = [192, 0, 2, 1];

fn filter(gateway_has_names: bool) -> Filter {
    let ports = ["8080:80", "5300:53/udp"].map(|it| it.parse().unwrap());
    Filter::new(&ports, gateway_has_names)
}

/// From a published port, which earns no exception.
fn attempts(to: [u8; 4], port: u16) -> [Vec<u8>; 2] {
    [
        tcp((GUEST, 80), (to, port), SYN),
        udp((GUEST, 53), (to, port)),
    ]
}

#[test]
fn ordinary_traffic_passes() {
    let mut frames = Vec::from(attempts(ELSEWHERE, 443));
    frames.extend([
        ethernet(0x0806, &[0; 28]),
        udp(([0; 4], 68), ([255; 4], 67)),
        udp((GUEST, 68), (GATEWAY, 67)),
        ipv4(GUEST, GATEWAY, 1, &[8, 0, 0, 0, 0, 1, 0, 1]),
        tcp((GUEST, 80), (GATEWAY, 40_000), SYN | ACK),
        tcp((GUEST, 80), (GATEWAY, 40_000), ACK),
    ]);
    for frame in frames {
        assert!(filter(false).admits(&frame), "{frame:?}");
    }
}

#[test]
fn no_ipv4_spelling_of_loopback_passes() {
    for to in [
        [127, 0, 0, 1],
        [127, 0, 0, 53],
        [127, 255, 255, 255],
        [0; 4],
        [0, 1, 2, 3],
        GATEWAY,
    ] {
        for frame in attempts(to, 5432) {
            assert!(!filter(true).admits(&frame), "{frame:?}");
        }
    }
    for frame in [53, 67]
        .into_iter()
        .flat_map(|port| attempts([127, 0, 0, 1], port))
    {
        assert!(!filter(true).admits(&frame), "{frame:?}");
    }
    assert!(!filter(true).admits(&ipv4(GUEST, [127, 0, 0, 1], 1, &[8; 8])));
}

#[test]
fn no_ipv6_spelling_passes() {
    for to in [
        "::1",
        "::",
        "::ffff:127.0.0.1",
        "::127.0.0.1",
        "::ffff:0.0.0.0",
        "fe80::1",
    ] {
        let to = to.parse::<Ipv6Addr>().unwrap().octets();
        let packet = [
            &[0x60, 0, 0, 0, 0, 8, 17, 64][..],
            &[0xfe; 16],
            &to,
            &[1; 8],
        ]
        .concat();
        assert!(!filter(true).admits(&ethernet(0x86dd, &packet)));
    }
}

#[test]
fn no_disguise_gets_a_connection_to_the_gateway() {
    let plain = tcp((GUEST, 80), (GATEWAY, 5432), SYN);
    let with = |at: usize, byte: u8| {
        let mut frame = plain.clone();
        frame[at] = byte;
        frame
    };
    // Options that look like an answer's header stand before the real one.
    let mut behind_options = with(14, 0x4a);
    behind_options.splice(34..34, tcp((GUEST, 80), (GATEWAY, 5432), ACK).split_off(34));
    let tagged = ethernet(0x8100, &[&[0, 1], &plain[12..]].concat());
    let (other_version, short_header, more_fragments, later_fragment) =
        (with(14, 0x65), with(14, 0x44), with(20, 0x20), with(21, 1));
    let mut frames = vec![
        behind_options,
        tagged,
        other_version,
        short_header,
        more_fragments,
        later_fragment,
    ];
    frames.extend(
        (0..=255)
            .filter(|flags| flags & (SYN | ACK) == SYN)
            .map(|flags| with(47, flags)),
    );
    frames.extend((0..plain.len()).map(|length| plain[..length].to_vec()));
    for frame in frames {
        assert!(!filter(true).admits(&frame), "{frame:?}");
    }
}

#[test]
fn the_guest_cannot_send_from_another_address() {
    for from in [[127, 0, 0, 1], [0; 4], GATEWAY, ELSEWHERE] {
        assert!(!filter(true).admits(&udp((from, 1), ([198, 51, 100, 1], 1))));
    }
    assert!(!filter(true).admits(&udp(([127, 0, 0, 1], 68), ([255; 4], 67))));
    assert!(!filter(true).admits(&udp((GUEST, 1), (GUEST, 53))));
}

#[test]
fn the_gateway_serves_names_only_for_a_resolver_on_loopback() {
    for frame in attempts(GATEWAY, 53) {
        assert!(filter(true).admits(&frame) && !filter(false).admits(&frame));
    }
}

#[test]
fn a_datagram_to_the_gateway_must_answer_one_to_a_published_port() {
    let (mut filter, answer) = (filter(false), |from, to| udp((GUEST, from), (GATEWAY, to)));
    filter.note_incoming(&udp((ELSEWHERE, 40_000), (GUEST, 53)));
    filter.note_incoming(&udp((GATEWAY, 40_000), (GUEST, 54)));
    assert!(!filter.admits(&answer(53, 40_000)) && !filter.admits(&answer(54, 40_000)));
    filter.note_incoming(&udp((GATEWAY, 40_000), (GUEST, 53)));
    assert!(filter.admits(&answer(53, 40_000)) && !filter.admits(&answer(53, 40_001)));

    let long_ago = std::time::Instant::now().checked_sub(super::TIME_TO_ANSWER);
    filter
        .exchanges
        .retain(|_, last| long_ago.map(|it| *last = it).is_some());
    assert!(!filter.admits(&answer(53, 40_000)));
}
