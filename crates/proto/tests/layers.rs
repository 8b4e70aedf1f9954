//! The crate's imports point one way.

#[test]
fn layers() {
    polyrail_lab::assert_layers(
        env!("CARGO_MANIFEST_DIR"),
        &[
            &["initiator", "handshake"],
            &["target", "pairing", "flow"],
            &["wire"],
            &["slice", "token", "size", "limits"],
            &["ids"],
        ],
    );
}
