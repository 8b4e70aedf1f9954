//! Parses a crate into its modules, with the names that each one defines, imports and mentions.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, UseTree, Visibility};

/// An index into the list that [`parse_crate`] returns.
pub type ModuleId = usize;
pub const ROOT: ModuleId = 0;

/// The segments of a path, as they are written.
pub type Segments = Vec<String>;

/// One leaf of a `use` tree.
pub struct Use {
    pub path: Segments,
    /// The name that it binds. A glob has none.
    pub name: Option<String>,
    pub is_public: bool,
}

/// A file's module, or one that is written inline.
#[derive(Default)]
pub struct Module {
    /// Relative to `src/`.
    pub file: PathBuf,
    /// The names that lead to it from the crate's root.
    pub path: Segments,
    pub parent: Option<ModuleId>,
    pub children: HashMap<String, ModuleId>,
    pub items: HashSet<String>,
    pub macros: HashSet<String>,
    pub uses: Vec<Use>,
    /// Every path in its code, outside `use` trees.
    pub mentions: Vec<Segments>,
    pub invoked_macros: Vec<String>,
}

/// Parses the crate whose root file is `root`, relative to `src`. Code under `#[cfg(test)]` is left out.
pub fn parse_crate(src: &Path, root: &Path) -> Vec<Module> {
    let mut modules = vec![Module { file: root.to_owned(), ..Module::default() }];
    let folder = root.parent().expect("a file has a folder").to_owned();
    Parser { src, modules: &mut modules, id: ROOT, folder }.parse_file();
    modules
}

/// Fills in one module.
struct Parser<'a> {
    src: &'a Path,
    modules: &'a mut Vec<Module>,
    id: ModuleId,
    /// Where the files of the module's children are, relative to `src`.
    folder: PathBuf,
}

impl Parser<'_> {
    fn module(&mut self) -> &mut Module {
        &mut self.modules[self.id]
    }

    fn parse_file(&mut self) {
        let path = self.src.join(&self.modules[self.id].file);
        let text = std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {path:?}: {error}"));
        let file = syn::parse_file(&text).unwrap_or_else(|error| panic!("cannot parse {path:?}: {error}"));
        self.parse_items(&file.items);
    }

    fn parse_items(&mut self, items: &[Item]) {
        for item in items {
            let (attributes, name) = attributes_and_name(item);
            if is_for_tests(attributes) {
                continue;
            }
            if let Some(name) = name {
                self.module().items.insert(name.to_string());
            }
            self.visit_item(item);
        }
    }

    fn add_uses(&mut self, tree: &UseTree, mut path: Segments, is_public: bool) {
        let (last, name) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_uses(&step.tree, path, is_public);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_uses(tree, path.clone(), is_public);
                }
                return;
            }
            UseTree::Glob(_) => return self.module().uses.push(Use { path, name: None, is_public }),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if last != "self" {
            path.push(last.to_string());
        }
        let name = name.or_else(|| path.last().cloned());
        self.module().uses.push(Use { path, name, is_public });
    }

    /// A macro's arguments have no grammar, so every run of names joined by `::` is taken for a path.
    fn add_mentions(&mut self, tokens: TokenStream) {
        let tokens: Vec<TokenTree> = tokens.into_iter().collect();
        let is_punct =
            |at: usize, mark: char| matches!(tokens.get(at), Some(TokenTree::Punct(p)) if p.as_char() == mark);
        let mut at = 0;
        while at < tokens.len() {
            match &tokens[at] {
                TokenTree::Group(group) => self.add_mentions(group.stream()),
                TokenTree::Ident(first) => {
                    let follows_dot = at >= 1 && is_punct(at - 1, '.');
                    let follows_range = at >= 2 && is_punct(at - 2, '.');
                    let mut path = vec![first.to_string()];
                    while is_punct(at + 1, ':')
                        && is_punct(at + 2, ':')
                        && let Some(TokenTree::Ident(next)) = tokens.get(at + 3)
                    {
                        path.push(next.to_string());
                        at += 3;
                    }
                    let is_field_or_method = follows_dot && !follows_range;
                    if !is_field_or_method {
                        self.module().mentions.push(path);
                    }
                }
                TokenTree::Punct(_) | TokenTree::Literal(_) => {}
            }
            at += 1;
        }
    }
}

impl Visit<'_> for Parser<'_> {
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        let name = item.ident.to_string();
        let folder = self.folder.join(&name);
        let file = match item.content {
            Some(_) => self.module().file.clone(),
            None if self.src.join(&folder).join("mod.rs").exists() => folder.join("mod.rs"),
            None => folder.with_extension("rs"),
        };
        let mut path = self.module().path.clone();
        path.push(name.clone());

        let id = self.modules.len();
        self.modules.push(Module { file, path, parent: Some(self.id), ..Module::default() });
        self.module().children.insert(name, id);
        let mut child = Parser { src: self.src, modules: self.modules, id, folder };
        match &item.content {
            Some((_, items)) => child.parse_items(items),
            None => child.parse_file(),
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.add_uses(&item.tree, Vec::new(), !matches!(item.vis, Visibility::Inherited));
        }
    }

    fn visit_item_macro(&mut self, item: &syn::ItemMacro) {
        if let Some(name) = &item.ident {
            self.module().macros.insert(name.to_string());
        }
        visit::visit_item_macro(self, item);
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if !matches!(item, ImplItem::Fn(method) if is_for_tests(&method.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_macro(&mut self, invocation: &syn::Macro) {
        match invocation.path.get_ident() {
            Some(name) => self.module().invoked_macros.push(name.to_string()),
            None => self.visit_path(&invocation.path),
        }
        self.add_mentions(invocation.tokens.clone());
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            let segments = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
            self.module().mentions.push(segments);
        }
        visit::visit_path(self, path);
    }

    fn visit_attribute(&mut self, _: &Attribute) {}
}

/// An item's attributes, and the name that it defines unless it is a module.
fn attributes_and_name(item: &Item) -> (&[Attribute], Option<&syn::Ident>) {
    match item {
        Item::Const(item) => (&item.attrs, Some(&item.ident)),
        Item::Enum(item) => (&item.attrs, Some(&item.ident)),
        Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
        Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
        Item::Static(item) => (&item.attrs, Some(&item.ident)),
        Item::Struct(item) => (&item.attrs, Some(&item.ident)),
        Item::Trait(item) => (&item.attrs, Some(&item.ident)),
        Item::Type(item) => (&item.attrs, Some(&item.ident)),
        Item::Union(item) => (&item.attrs, Some(&item.ident)),
        Item::Impl(item) => (&item.attrs, None),
        Item::Mod(item) => (&item.attrs, None),
        Item::Use(item) => (&item.attrs, None),
        _ => (&[], None),
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| {
        attribute.path().is_ident("cfg") && attribute.parse_args::<syn::Ident>().is_ok_and(|name| name == "test")
    })
}
