//! One program serves every target, so that it is linked once. `scripts/fuzz` builds and runs it.
#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| pmcvm::fuzz::run_chosen_target(input));

#[cfg(not(fuzzing))]
fn main() -> Result<(), &'static str> {
    Err("this was built without libFuzzer; run scripts/fuzz")
}
