//! The compression formats of kernels and their modules.

use std::io::{self, Read};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    Gzip,
    Lz4,
    Xz,
    Zstd,
}

impl Compression {
    pub fn of(data: &[u8]) -> Option<Self> {
        match data {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            [0x02, 0x21, 0x4c, 0x18, ..] => Some(Self::Lz4),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    pub fn tool(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Lz4 => "lz4",
            Self::Xz => "xz",
            Self::Zstd => "zstd",
        }
    }

    pub fn reader<'a>(self, data: &'a [u8]) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::GzDecoder::new(data)),
            Self::Lz4 => Box::new(lz4_flex::frame::FrameDecoder::new(data)),
            Self::Xz => Box::new(lzma_rust2::XzReader::new(data, false)),
            Self::Zstd => {
                Box::new(ruzstd::decoding::StreamingDecoder::new(data).map_err(io::Error::other)?)
            }
        })
    }
}

/// Stores bytes in JSON as a zlib stream in hexadecimal. For `#[serde(with)]`.
pub mod deflated {
    use std::io::Read;

    use flate2::bufread::{ZlibDecoder, ZlibEncoder};
    use serde::{Deserializer, Serializer, de, ser};

    /// Twice this, with all else, must fit a message of a migration.
    pub const MOST_BYTES: usize = 4 << 20;

    pub fn serialize<S: Serializer>(bytes: &[u8], out: S) -> Result<S::Ok, S::Error> {
        let (mut encoder, mut packed) = (
            ZlibEncoder::new(bytes, flate2::Compression::fast()),
            Vec::new(),
        );
        encoder
            .read_to_end(&mut packed)
            .map_err(ser::Error::custom)?;
        hex::serialize(packed, out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: From<Vec<u8>>>(
        input: D,
    ) -> Result<T, D::Error> {
        let (packed, mut bytes): (Vec<u8>, _) = (hex::deserialize(input)?, Vec::new());
        let mut decoder = ZlibDecoder::new(&packed[..]).take(MOST_BYTES as u64 + 1);
        match decoder.read_to_end(&mut bytes).map_err(de::Error::custom)? {
            0..=MOST_BYTES => Ok(bytes.into()),
            _ => Err(de::Error::custom("a firmware image is too large")),
        }
    }
}
