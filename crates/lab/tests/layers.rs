//! The check of layers, on small made-up crates and on this one.

use polyrail_lab::{assert_layers, layer_violations};

const HIGH_OVER_LOW: &[&[&str]] = &[&["high"], &["low"]];

/// The first line of each complaint about a crate that has these files under `src/`.
fn violations(files: &[(&str, &str)], layers: &[&[&str]]) -> Vec<String> {
    let package = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = package.path().join("src").join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let violations = layer_violations(package.path().to_str().unwrap(), layers);
    violations.iter().map(|text| text.lines().next().unwrap().to_owned()).collect()
}

/// The complaints about a crate whose lower layer is `low`.
fn violations_of_low(low: &str) -> Vec<String> {
    let files = [
        ("lib.rs", "mod high; mod low; pub use high::Thing as Exported; pub mod all { pub use crate::high::*; }"),
        ("high/mod.rs", "mod thing; pub use self::thing::{Thing, thing};"),
        ("high/thing.rs", "pub struct Thing; pub fn thing() {} macro_rules! shout { () => {} }"),
        ("low.rs", low),
    ];
    violations(&files, HIGH_OVER_LOW)
}

#[test]
fn this_crate_has_no_circles() {
    assert_layers(env!("CARGO_MANIFEST_DIR"), &[]);
}

#[test]
#[should_panic(expected = "`layers` is in no layer")]
fn a_violation_fails_the_test() {
    assert_layers(env!("CARGO_MANIFEST_DIR"), &[&["host"]]);
}

#[test]
fn an_import_that_points_up_is_found_however_it_is_written() {
    for (low, path) in [
        ("use crate::high::Thing;", "crate::high::Thing"),
        ("use super::{high::{Thing as Other}};", "super::high::Thing"),
        ("use crate::Exported;", "crate::Exported"),
        ("use crate::all::Thing;", "crate::all::Thing"),
        ("pub use crate::high::Thing;", "crate::high::Thing"),
        ("use crate::high::{self}; fn f() { high::thing() }", "high::thing"),
        ("fn f() { use crate::high::thing; }", "crate::high::thing"),
        ("fn f(_: Vec<crate::Exported>) {}", "crate::Exported"),
        ("fn f() { assert!(matches!(1, (crate::Exported::ONE))); }", "crate::Exported::ONE"),
        ("macro_rules! m { () => { $crate::high::thing() } }", "crate::high::thing"),
        ("fn f() { shout!() }", "shout!"),
        ("impl crate::Exported {}", "crate::Exported"),
        ("mod inner { use super::super::Exported; }", "super::super::Exported"),
    ] {
        assert_eq!(violations_of_low(low), [format!("an import points up: low.rs -> high/thing.rs (`{path}`)")]);
    }
}

#[test]
fn tests_doc_links_and_other_crates_do_not_count() {
    let low = "
        use std::thread as high;
        /// See [`crate::high::Thing`].
        pub(crate) fn f() { high::thing(); println!(\"crate::high::Thing\"); }
        #[cfg(test)] use crate::Exported;
        #[cfg(test)] mod tests { use crate::high::Thing; }";
    assert_eq!(violations_of_low(low), [""; 0]);
}

#[test]
fn imports_may_point_down_but_not_sideways_or_at_the_root() {
    let mut files =
        [("lib.rs", "mod high; mod low; fn f() {}"), ("high.rs", "use crate::low::g;"), ("low.rs", "fn g() {}")];
    assert_eq!(violations(&files, HIGH_OVER_LOW), [""; 0]);
    assert_eq!(
        violations(&files, &[&["high", "low"]]),
        ["an import joins two modules of one layer: high.rs -> low.rs (`crate::low::g`)"]
    );
    files[2].1 = "fn g() { crate::f() }";
    assert_eq!(violations(&files, HIGH_OVER_LOW), ["an import points up: low.rs -> lib.rs (`crate::f`)"]);
}

#[test]
fn the_list_must_match_the_modules() {
    let files = [("lib.rs", "mod high; mod extra; #[cfg(test)] mod tests;"), ("high.rs", ""), ("extra.rs", "")];
    assert_eq!(violations(&files, HIGH_OVER_LOW), ["`extra` is in no layer", "`low` is listed, but is no module"]);
}

#[test]
fn a_circle_may_have_three_files_but_not_four() {
    let mut files = [
        ("bin/tool/main.rs", "mod a; mod b; mod c; mod d;"),
        ("bin/tool/a.rs", "struct A(crate::b::B);"),
        ("bin/tool/b.rs", "struct B(crate::c::C);"),
        ("bin/tool/c.rs", "struct C(crate::a::A);"),
        ("bin/tool/d.rs", "struct D(crate::a::A);"),
    ];
    assert_eq!(violations(&files, &[]), [""; 0]);
    files[3].1 = "struct C(crate::d::D);";
    assert_eq!(
        violations(&files, &[]),
        ["a circle has 4 files: bin/tool/a.rs, bin/tool/b.rs, bin/tool/c.rs, bin/tool/d.rs"]
    );
}

#[test]
fn two_folders_may_not_import_each_other_even_through_different_files() {
    let files = [
        ("lib.rs", "mod a; mod b;"),
        ("a.rs", "mod one; struct A;"),
        ("a/one.rs", "use crate::b::B;"),
        ("b/mod.rs", "mod two; struct B;"),
        ("b/two.rs", "use crate::a::A;"),
    ];
    assert_eq!(violations(&files, &[]), ["a circle joins folders: a, b"]);
}

#[test]
fn a_parent_imports_a_child_only_if_its_own_code_uses_it() {
    let mut files = [
        ("lib.rs", "mod rail;"),
        ("rail/mod.rs", "mod tcp; pub use tcp::Tcp; trait Rail {} fn f(tcp: u8) -> u8 { tcp }"),
        ("rail/tcp/mod.rs", "struct Tcp; impl super::Rail for Tcp {}"),
    ];
    assert_eq!(violations(&files, &[]), [""; 0]);
    files[1].1 = "mod tcp; pub use tcp::Tcp; trait Rail {} fn f() -> Tcp { Tcp }";
    assert_eq!(violations(&files, &[]), ["a circle joins folders: rail/mod.rs, rail/tcp"]);
}

#[test]
fn globs_that_lead_to_each_other_are_resolved() {
    let files = [
        ("lib.rs", "mod high; mod low;"),
        ("high.rs", "use crate::low::*; fn f() -> String { g() }"),
        ("low.rs", "use crate::high::*; fn g() -> String { f() }"),
    ];
    assert_eq!(violations(&files, HIGH_OVER_LOW), ["an import points up: low.rs -> high.rs (`crate::high`)"]);
}
