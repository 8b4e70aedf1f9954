#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| polyrail_fuzz::request(bytes));
