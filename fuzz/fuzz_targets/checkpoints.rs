#![no_main]

use rescind_fuzz::{Part, damage_and_use};

libfuzzer_sys::fuzz_target!(|input: &[u8]| damage_and_use(Part::Checkpoint, input));
