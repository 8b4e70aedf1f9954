//! The rules that a crate's imports must keep.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use petgraph::algo::tarjan_scc;
use petgraph::graphmap::DiGraphMap;

use super::imports::{Import, find_imports};
use super::source::{Module, ROOT, parse_crate};

/// The most files of one folder that may import each other in a circle.
const LARGEST_CIRCLE: usize = 3;

/// Panics unless the imports of the package in `crate_dir` point one way.
///
/// `layers` lists the library's top-level modules from the top down. `lib.rs` is above them all. These are failures:
///
/// - a module that is not listed, or a listed one that does not exist;
/// - an import from a higher layer, or from another module of the same layer;
/// - a circle that joins two folders, even if it leaves a folder by another file than it entered by;
/// - a circle of more than three files.
///
/// An empty `layers` checks circles alone, as is always done for the package's binaries.
///
/// A file imports another if it names anything that the other defines, through whatever re-exports. So an `impl` of a
/// type imports the type's file. Re-exports of a module's own children, `#[cfg(test)]` items and doc links do not
/// count.
#[track_caller]
pub fn assert_layers(crate_dir: &str, layers: &[&[&str]]) {
    let violations = layer_violations(crate_dir, layers);
    assert!(violations.is_empty(), "the imports of {crate_dir} do not point one way:\n{}", violations.join("\n"));
}

/// What [`assert_layers`] would complain of.
pub fn layer_violations(crate_dir: &str, layers: &[&[&str]]) -> Vec<String> {
    let src = Path::new(crate_dir).join("src");
    let roots = crate_roots(&src);
    assert!(!roots.is_empty(), "{src:?} has no library or binary");
    let mut violations = Vec::new();
    for (index, root) in roots.iter().enumerate() {
        let modules = parse_crate(&src, root);
        let imports = find_imports(&modules);
        if index == 0 && !layers.is_empty() {
            check_listing(&modules, layers, &mut violations);
            check_directions(&imports, layers, &mut violations);
        }
        check_folder_circles(&src, &imports, &mut violations);
        check_file_circles(&imports, &mut violations);
    }
    violations
}

/// The root files of the library and then of the binaries, relative to `src`.
fn crate_roots(src: &Path) -> Vec<PathBuf> {
    let mut roots = vec![PathBuf::from("lib.rs"), PathBuf::from("main.rs")];
    for entry in std::fs::read_dir(src.join("bin")).into_iter().flatten() {
        let binary = Path::new("bin").join(entry.expect("cannot list the binaries").file_name());
        roots.push(binary.join("main.rs"));
        roots.push(binary);
    }
    roots.retain(|root| src.join(root).is_file());
    roots
}

fn check_listing(modules: &[Module], layers: &[&[&str]], violations: &mut Vec<String>) {
    let root = &modules[ROOT];
    let listed = layers.concat();
    for module in modules {
        if let [name] = &module.path[..]
            && module.file != root.file
            && !listed.contains(&name.as_str())
        {
            violations.push(format!("`{name}` is in no layer"));
        }
    }
    for name in listed {
        if !root.children.contains_key(name) {
            violations.push(format!("`{name}` is listed, but is no module"));
        }
    }
}

fn check_directions(imports: &[Import], layers: &[&[&str]], violations: &mut Vec<String>) {
    // The root file has depth 0. A module that is not listed has none, and is reported as such.
    let depth = |module: &Module| {
        if module.file == Path::new("lib.rs") || module.file == Path::new("main.rs") {
            return Some(0);
        }
        let layer = layers.iter().position(|layer| layer.contains(&module.path[0].as_str()))?;
        Some(layer + 1)
    };
    for import in imports {
        let (Some(from), Some(to)) = (depth(import.from), depth(import.to)) else { continue };
        if to < from {
            violations.push(format!("an import points up: {}", describe(import)));
        } else if to == from && import.from.path.first() != import.to.path.first() {
            violations.push(format!("an import joins two modules of one layer: {}", describe(import)));
        }
    }
}

/// Looks at each folder in turn, taking each of its subfolders as one node.
fn check_folder_circles(src: &Path, imports: &[Import], violations: &mut Vec<String>) {
    // `a.rs` belongs to the folder `a/` if there is one, just as `a/mod.rs` would.
    let place = |module: &Module| {
        let folder = module.file.with_extension("");
        if src.join(&folder).is_dir() { folder.join("mod.rs") } else { module.file.clone() }
    };
    let places: Vec<_> = imports.iter().map(|import| (place(import.from), place(import.to), import)).collect();
    let folders: BTreeSet<&Path> = places.iter().flat_map(|(from, ..)| from.ancestors().skip(1)).collect();
    for folder in folders {
        let mut edges = Vec::new();
        for (from, to, import) in &places {
            if let Some(from) = entry_of(folder, from)
                && let Some(to) = entry_of(folder, to)
                && from != to
            {
                edges.push(Edge { from, to, import });
            }
        }
        for circle in circles(&edges) {
            if circle.iter().any(|entry| src.join(entry).is_dir()) {
                violations.push(describe_circle("a circle joins folders", &circle, &edges));
            }
        }
    }
}

/// The file or subfolder directly in `folder` that is or holds `file`.
fn entry_of<'a>(folder: &Path, file: &'a Path) -> Option<&'a Path> {
    file.ancestors().find(|entry| entry.parent() == Some(folder))
}

fn check_file_circles(imports: &[Import], violations: &mut Vec<String>) {
    let edges: Vec<_> =
        imports.iter().map(|import| Edge { from: &import.from.file, to: &import.to.file, import }).collect();
    for circle in circles(&edges) {
        if circle.len() > LARGEST_CIRCLE {
            violations.push(describe_circle(&format!("a circle has {} files", circle.len()), &circle, &edges));
        }
    }
}

/// An import, as an edge between files or folders.
struct Edge<'a> {
    from: &'a Path,
    to: &'a Path,
    import: &'a Import<'a>,
}

/// The strongly connected components that have more than one node.
fn circles<'a>(edges: &[Edge<'a>]) -> Vec<BTreeSet<&'a Path>> {
    let graph: DiGraphMap<&Path, ()> = edges.iter().map(|edge| (edge.from, edge.to)).collect();
    tarjan_scc(&graph).into_iter().filter(|nodes| nodes.len() > 1).map(BTreeSet::from_iter).collect()
}

fn describe_circle(complaint: &str, circle: &BTreeSet<&Path>, edges: &[Edge]) -> String {
    let names: Vec<_> = circle.iter().map(|node| node.display().to_string()).collect();
    let mut text = format!("{complaint}: {}", names.join(", "));
    for edge in edges {
        if circle.contains(edge.from) && circle.contains(edge.to) {
            text += &format!("\n    {}", describe(edge.import));
        }
    }
    text
}

fn describe(import: &Import) -> String {
    format!("{} -> {} (`{}`)", import.from.file.display(), import.to.file.display(), import.path)
}
