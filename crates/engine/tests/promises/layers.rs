//! The crate's imports point one way.

#[test]
fn layers() {
    polyrail_lab::assert_layers(
        env!("CARGO_MANIFEST_DIR"),
        &[&["api"], &["runtime"], &["link"], &["lane"], &["rail"], &["copy"], &["memory", "metrics"], &["base"]],
    );
}
