//! Makes a program's symbols readable, and safe for any output.

use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, Symbol};

use crate::profiler::linux::symbols::LONGEST_NAME;

/// Keeps the start of a text. A short symbol can stand for an enormous name.
#[derive(Default)]
struct Start(String);

impl Write for Start {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for letter in text.chars() {
            if self.0.len() >= LONGEST_NAME {
                return Err(fmt::Error);
            }
            self.0.push(letter);
        }
        Ok(())
    }
}

/// A Rust or C++ name, without its hash, its parameters or its version.
pub fn demangled(symbol: &[u8]) -> String {
    let symbol = symbol.split(|&byte| byte == b'@').next().unwrap_or(symbol);
    let (text, mut name) = (String::from_utf8_lossy(symbol), Start::default());
    if let Ok(rust) = rustc_demangle::try_demangle(&text) {
        _ = write!(name, "{rust:#}");
    } else if let Some(cpp) = (symbol.starts_with(b"_Z"))
        .then(|| Symbol::new(symbol).ok())
        .flatten()
    {
        let options = DemangleOptions::new().no_params().no_return_type();
        let result = cpp.structured_demangle(&mut name, &options);
        if result.is_err() && name.0.len() < LONGEST_NAME {
            name.0.clear();
        }
    }
    readable(if name.0.is_empty() { &text } else { &name.0 })
}

/// As [`plain`](crate::profiler::linux::symbols::plain), but `operator[]` and `<T as Trait>` stay.
pub fn readable(name: &str) -> String {
    let (mut text, mut before) = (String::new(), ' ');
    let mut letters = name.trim().chars().take(LONGEST_NAME).peekable();
    while let Some(letter) = letters.next() {
        before = match letter {
            ';' => ':',
            // Our own frames and suffixes start so, and those of flame-graph tools with `_[`.
            '[' if matches!(before, ' ' | '_') => '(',
            // A folded stack ends with a space and a number.
            ' ' if letters
                .peek()
                .is_none_or(|it| it.is_ascii_digit() || *it == '.') =>
            {
                '_'
            }
            // A line that starts so is a comment.
            '#' if text.is_empty() => '?',
            ' '..='~' => letter,
            _ => '?',
        };
        text.push(before);
    }
    if text.is_empty() { "?".into() } else { text }
}

#[test]
fn names_are_demangled_and_cannot_pass_for_ours() {
    for (symbol, name) in [
        ("main", "main"),
        ("f", "f"),
        ("read@@GLIBC_2.2.5", "read"),
        ("_ZN3app4work17h0123456789abcdefE", "app::work"),
        ("_RNvCs1234_3app4work", "app::work"),
        ("_ZN2ns5TableixEm", "ns::Table::operator[]"),
        ("_Z3maxIiET_S0_S0_", "max<int>"),
        ("_Znonsense", "_Znonsense"),
        ("[hypervisor]", "(hypervisor]"),
        ("a [inlined];b 7\n\x1b", "a (inlined]:b_7??"),
        ("", "?"),
    ] {
        assert_eq!(demangled(symbol.as_bytes()), name);
    }
    assert_eq!(demangled(&[b'a'; 4000]).len(), LONGEST_NAME);
}
