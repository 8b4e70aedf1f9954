#![no_main]
// The command keeps these modules private, so they are compiled in here, with parts that only it uses.
#![allow(dead_code)]

#[path = "../../crates/cli/src/files/manifest.rs"]
mod manifest;
#[path = "../../crates/cli/src/text.rs"]
mod text;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(entries) = manifest::decode(bytes) else { return };
    assert_eq!(manifest::encode(&entries).unwrap(), bytes);
    let mut parts = entries.iter().flat_map(|entry| entry.path.components());
    assert!(parts.all(|part| matches!(part, std::path::Component::Normal(_))));
});
