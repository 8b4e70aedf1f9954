//! Resolves the paths in a crate's modules to the files that define what they name.

use std::collections::BTreeMap;
use std::path::Path;

use super::source::{Module, ModuleId, ROOT};

/// One file's dependence on another.
pub struct Import<'a> {
    pub from: &'a Module,
    pub to: &'a Module,
    /// The first path that shows it, as it is written.
    pub path: String,
}

/// One import for each pair of files of which the first depends on the second, ordered by their names.
pub fn find_imports(modules: &[Module]) -> Vec<Import<'_>> {
    let mut imports: BTreeMap<(&Path, &Path), Import> = BTreeMap::new();
    for (id, from) in modules.iter().enumerate() {
        for (to, path) in dependencies(modules, id) {
            let to = &modules[to];
            if from.file != to.file {
                imports.entry((&from.file, &to.file)).or_insert(Import { from, to, path });
            }
        }
    }
    imports.into_values().collect()
}

/// The modules that define what module `id` uses, each with the path by which it does.
fn dependencies(modules: &[Module], id: ModuleId) -> Vec<(ModuleId, String)> {
    let module = &modules[id];
    let owner = modules.iter().find(|it| it.file == module.file).expect("the module itself has that file");
    let mut resolver = Resolver { modules, in_progress: Vec::new() };
    let mut found = Vec::new();

    for import in &module.uses {
        let is_glob = import.name.is_none();
        let to = match resolver.resolve(id, &import.path, is_glob) {
            Some(Target::ItemOf(to)) => to,
            Some(Target::Module(to)) if is_glob => to,
            // What is taken from a module that is imported by name shows among the mentions.
            _ => continue,
        };
        let reexports_a_child = import.is_public && modules[to].path.starts_with(&owner.path);
        if !reexports_a_child {
            found.push((to, import.path.join("::")));
        }
    }
    for path in &module.mentions {
        if let Some(Target::ItemOf(to)) = resolver.resolve(id, path, false) {
            found.push((to, path.join("::")));
        }
    }
    // A `macro_rules!` can be in scope without any import.
    for name in &module.invoked_macros {
        if !module.macros.contains(name)
            && let Some(to) = modules.iter().position(|it| it.macros.contains(name))
        {
            found.push((to, format!("{name}!")));
        }
    }
    found
}

#[derive(Clone, Copy)]
enum Target {
    Module(ModuleId),
    /// Something that this module defines.
    ItemOf(ModuleId),
    /// Something of another crate's.
    External,
}

struct Resolver<'a> {
    modules: &'a [Module],
    /// The names that are being looked up, since globs may lead back to where they began.
    in_progress: Vec<(ModuleId, &'a str, bool)>,
}

impl<'a> Resolver<'a> {
    /// What `path` names when it is written in `scope`. A module and a function may share a name, and `wants_module`
    /// says which of them the last segment means.
    fn resolve(&mut self, scope: ModuleId, path: &'a [String], wants_module: bool) -> Option<Target> {
        let mut module = scope;
        for (at, segment) in path.iter().enumerate() {
            let is_last = at + 1 == path.len();
            let target = match segment.as_str() {
                "crate" => Some(Target::Module(ROOT)),
                "self" => Some(Target::Module(module)),
                "super" => self.modules[module].parent.map(Target::Module),
                name => self.look_up(module, name, wants_module || !is_last),
            };
            match target {
                Some(Target::Module(next)) => module = next,
                Some(target) => return Some(target),
                None if at == 0 => return None,
                // The crate compiles, so a macro or an `extern` block in that module defines it.
                None => return Some(Target::ItemOf(module)),
            }
        }
        Some(Target::Module(module))
    }

    fn look_up(&mut self, module: ModuleId, name: &'a str, wants_module: bool) -> Option<Target> {
        let question = (module, name, wants_module);
        if self.in_progress.contains(&question) {
            return None;
        }
        self.in_progress.push(question);
        let target = self.search(module, name, wants_module);
        self.in_progress.pop();
        target
    }

    fn search(&mut self, id: ModuleId, name: &'a str, wants_module: bool) -> Option<Target> {
        let module = &self.modules[id];
        let child = module.children.get(name).copied().map(Target::Module);
        if wants_module && child.is_some() {
            return child;
        }
        if module.items.contains(name) {
            return Some(Target::ItemOf(id));
        }
        if let Some(import) = module.uses.iter().find(|import| import.name.as_deref() == Some(name)) {
            return Some(self.resolve(id, &import.path, wants_module).unwrap_or(Target::External));
        }
        if child.is_some() {
            return child;
        }
        for glob in module.uses.iter().filter(|import| import.name.is_none()) {
            if let Some(Target::Module(source)) = self.resolve(id, &glob.path, true)
                && let Some(target) = self.look_up(source, name, wants_module)
            {
                return Some(target);
            }
        }
        None
    }
}
