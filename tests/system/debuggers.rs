//! Debuggers.
