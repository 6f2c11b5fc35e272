use super::*;

fn port(text: &str) -> PublishedPort {
    text.parse().unwrap()
}

#[test]
fn a_port_is_on_loopback_unless_an_address_is_given() {
    for (text, meaning) in [
        ("8080:80", "127.0.0.1:8080:80"),
        ("localhost:8080:80/TCP", "127.0.0.1:8080:80"),
        (" 0.0.0.0:53:5353/UDP ", "0.0.0.0:53:5353/udp"),
    ] {
        assert_eq!(port(text).to_string(), meaning);
    }
}

#[test]
fn a_bad_port_is_refused_with_the_cause() {
    for (text, cause) in [
        ("80", "HOST:GUEST"),
        ("0:80", "from 1 to 65535"),
        ("8080:65536", "\"65536\""),
        ("8080:80/sctp", "/sctp"),
        ("[::1]:8080:80", "IPv4"),
        ("example.org:8080:80", "IPv4"),
    ] {
        let message = text.parse::<PublishedPort>().unwrap_err().to_string();
        assert!(message.contains(cause), "{text}: {message}");
    }
}

#[test]
fn ports_that_passt_would_confuse_are_refused() {
    let check = |texts: [&str; 2]| PublishedPort::check_all(&texts.map(port)).is_ok();
    assert!(check(["53:53", "53:53/udp"]) && check(["8080:80", "8081:80"]));
    assert!(!check(["8080:80", "192.0.2.1:8080:81"]) && !check(["1:53/udp", "2:53/udp"]));
}

#[test]
fn a_port_in_use_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    for (address, protocol) in [(listener.local_addr(), "tcp"), (socket.local_addr(), "udp")] {
        let number = address.unwrap().port();
        let refusal = port(&format!("{number}:80/{protocol}"))
            .ensure_free()
            .unwrap_err();
        assert!(
            refusal
                .to_string()
                .contains(&format!("port {number} is in use")),
            "{refusal}"
        );
    }
}
