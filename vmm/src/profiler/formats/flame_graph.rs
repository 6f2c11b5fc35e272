//! A flame graph, with a colour for each layer.

use std::io::Write;

use anyhow::Result;
use inferno::flamegraph::{self, color};

use super::Caption;
use crate::profiler::recording::{CUT_SHORT, Frame, Kind, Layer, Recording};

/// inferno colours by name, and leaves this out when it draws. A kernel and a program may both have
/// a `memcpy`.
const KERNEL_SUFFIX: &str = "_[k]";
const PROCESS: [u8; 3] = [220, 220, 220];

pub fn write(recording: &Recording, caption: &Caption, file: impl Write) -> Result<()> {
    let names = Vec::from_iter(recording.frames().map(|frame| match frame.layer {
        Layer::GuestKernel => format!("{}{KERNEL_SUFFIX}", frame.name),
        _ => frame.name.clone(),
    }));
    let mut lines = Vec::from_iter(recording.folded(caption.grouping, &names));
    let roots = (lines.iter()).filter_map(|line| Some((line.split_once(';')?.0, PROCESS)));
    let frames = names
        .iter()
        .map(String::as_str)
        .zip(recording.frames().map(colour));
    let mut palette = color::PaletteMap::default();
    // The frame at the very bottom has no name.
    for (name, [r, g, b]) in [("", PROCESS)].into_iter().chain(roots).chain(frames) {
        palette.insert(name, color::Color { r, g, b });
    }

    let mut options = flamegraph::Options::default();
    options.title.clone_from(&caption.title);
    options.subtitle =
        Some("green: programs; orange: the guest's kernel; blue: the hypervisor".into());
    options.count_name = caption.event.as_deref().unwrap_or("samples").into();
    options.deterministic = true;
    options.text_truncate_direction = flamegraph::TextTruncateDirection::Right;
    options.palette_map = Some(&mut palette);
    if lines.is_empty() {
        // The library would draw an error, and fail.
        lines.push("[no samples] 1".into());
        options.count_name = "placeholder".into();
    }
    Ok(flamegraph::from_lines(
        &mut options,
        lines.iter().map(String::as_str),
        file,
    )?)
}

/// Its shade goes by the name, so that neighbours stand apart.
fn colour(frame: &Frame) -> [u8; 3] {
    let base = match (frame.layer, frame.kind) {
        _ if frame.name == CUT_SHORT => [215, 120, 120],
        (Layer::GuestUser, Kind::Inlined) => [160, 215, 160],
        (Layer::GuestUser, _) => [100, 185, 100],
        (Layer::GuestKernel, _) => [220, 150, 60],
        (Layer::Hypervisor, _) => [100, 155, 220],
        (Layer::Idle, _) => [195, 195, 195],
        (Layer::Lost, _) => [185, 135, 205],
    };
    let shade = crc32fast::hash(frame.name.as_bytes()).to_le_bytes()[0] % 32;
    base.map(|it: u8| it + shade)
}
