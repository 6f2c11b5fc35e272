//! Hosts that share their counters, lack them, or count badly. Counts are right, or the user is told.

mod no_counters;
mod old_kvm;
mod shared;
mod two_cpus;

/// User-mode branches on counter 0: 1,002 of them.
const COUNT: &str = "wrmsr <select 0> 0x4100<branches>; user-spin 1000; count: rdmsr <counter 0>";

/// Counts three times, and waits for the host before the second and the third.
const THREE_COUNTS: &str = "\
wrmsr <select 0> 0x4100<branches>; user-spin 1000; before: rdmsr <counter 0>; print; wait
wrmsr <counter 0> 0; user-spin 1000; during: rdmsr <counter 0>; print; wait
wrmsr <counter 0> 0; user-spin 1000; after: rdmsr <counter 0>";
