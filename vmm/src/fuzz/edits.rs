//! Small changes to a good input, most of which leave its syntax whole.

use arbitrary::{Result, Unstructured};

/// A number of any size, often at or beside a power of two.
pub fn number(input: &mut Unstructured) -> Result<u64> {
    Ok(match input.int_in_range(0..=3)? {
        0 => input.int_in_range(0..=9)?,
        1 => input.arbitrary::<u8>()?.into(),
        2 => (1_u64.unbounded_shl(input.int_in_range(0..=64)?))
            .wrapping_add_signed(input.int_in_range(-1..=1)?),
        _ => input.arbitrary()?,
    })
}

/// A few of the input's own bytes.
pub fn noise<'a>(input: &mut Unstructured<'a>) -> Result<&'a [u8]> {
    let length = input.int_in_range(0..=32)?;
    input.bytes(input.len().min(length))
}

/// `good` with some words, digits and lines changed. A word may become one of `vocabulary`.
pub fn text(good: &str, vocabulary: &str, input: &mut Unstructured) -> Result<Vec<u8>> {
    let mut lines = Vec::from_iter(good.split_inclusive('\n').map(Vec::from));
    let most = *input.choose(&[1, 1, 3, 12])?;
    for _ in 0..input.int_in_range(0..=most)? {
        let index = input.choose_index(lines.len())?;
        let line = &mut lines[index];
        let at = input.int_in_range(0..=line.len())?;
        let (place, new) = match input.int_in_range(0..=15)? {
            0..=4 => (last_word(line), number(input)?.to_string().into()),
            5..=8 => {
                let words = Vec::from_iter(vocabulary.split(' '));
                (last_word(line), Vec::from(*input.choose(&words)?))
            }
            9..=11 => (
                at..line.len().min(at + 1),
                vec![*input.choose(b"0123456789abcdef")?],
            ),
            12 => (0..line.len(), Vec::new()),
            13 => (0..0, line.clone()),
            14 => (at..line.len(), Vec::new()),
            _ => (at..at, noise(input)?.into()),
        };
        line.splice(place, new);
    }
    Ok(lines.concat())
}

/// That is the value, in every format that has one on each line.
fn last_word(line: &[u8]) -> std::ops::Range<usize> {
    let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let end = line.iter().rposition(is_in_word).map_or(0, |last| last + 1);
    let before = line[..end].iter().rposition(|byte| !is_in_word(byte));
    before.map_or(0, |before| before + 1)..end
}

/// `good` with numbers written over some of its fields, and perhaps cut short.
pub fn binary(good: &[u8], input: &mut Unstructured) -> Result<Vec<u8>> {
    let mut bytes = good.to_vec();
    for _ in 0..input.int_in_range(0..=6)? {
        let (at, width) = (
            input.choose_index(bytes.len())?,
            input.choose(&[1, 2, 4, 8])?,
        );
        let field = bytes[at / width * width..].iter_mut().take(*width);
        (field.zip(number(input)?.to_le_bytes())).for_each(|(to, from)| *to = from);
    }
    if input.ratio(1, 8)? {
        bytes.truncate(input.choose_index(bytes.len())?);
    }
    Ok(bytes)
}
