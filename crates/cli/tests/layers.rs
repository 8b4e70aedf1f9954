//! Imports form no circles.

#[test]
fn the_command_has_no_import_circle() {
    polyrail_lab::assert_layers(env!("CARGO_MANIFEST_DIR"), &[]);
}

/// The bindings' own tests are in Python.
#[test]
fn the_bindings_have_no_import_circle() {
    polyrail_lab::assert_layers(concat!(env!("CARGO_MANIFEST_DIR"), "/../../python"), &[]);
}
