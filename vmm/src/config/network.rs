//! Whether the VM has a network.

use anyhow::Result;

use super::{Sources, key, values};

/// VMware's own keys never turn it on, because a VM that was on a private network would reach ours.
pub fn is_on(sources: &Sources) -> Result<bool> {
    let present = sources
        .get("ethernet0.present", values::boolean)
        .ok()
        .flatten();
    let is_removed = present == Some(false) && !sources.is_from_flag(key::NETWORK);
    let backend = sources.get(key::NETWORK, backend)?;
    if backend.is_none() && present == Some(true) {
        log::warn!(
            "the network card ethernet0 stays off; give --net user to connect it, or --net none to \
             leave it so"
        );
    }
    Ok(backend == Some(true) && !is_removed)
}

pub fn backend(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "user" => Ok(true),
        "none" => Ok(false),
        _ => Err("expected none or user"),
    }
}
