//! Tests that run pmcvm against real guests.
mod hosts;
