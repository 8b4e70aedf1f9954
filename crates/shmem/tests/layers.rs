//! The library's imports point one way.

#[test]
fn each_module_imports_only_those_below_it() {
    polyrail_lab::assert_layers(
        env!("CARGO_MANIFEST_DIR"),
        &[
            &["abi"],
            &["lifecycle"],
            &["startup"],
            &["job"],
            &["collective"],
            &["rma"],
            &["transport"],
            &["memory"],
            &["call"],
            &["process"],
            &["launcher"],
        ],
    );
}
