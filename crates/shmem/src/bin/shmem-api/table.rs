//! Reading `api/table.txt`, whose first lines describe it.

use std::collections::HashMap;

/// One C function.
#[derive(Clone, Default)]
pub struct Function {
    pub section: &'static str,
    /// Everything before the name.
    pub returns: String,
    pub name: String,
    pub parameters: String,
    pub body: String,
    /// A C expression for the bytes in one of its elements.
    pub size: String,
    /// The generic name that chooses it, and the basic type for which it does.
    pub generic: Option<(String, &'static str)>,
}

impl Function {
    pub fn is_public(&self) -> bool {
        !self.returns.starts_with("static")
    }

    pub fn has_context(&self) -> bool {
        self.parameters.starts_with("shmem_ctx_t ctx")
    }
}

#[derive(Default)]
struct Names {
    /// Each type's spelling, and that of the basic type which it is.
    types: HashMap<&'static str, (&'static str, &'static str)>,
    bits: HashMap<&'static str, &'static str>,
    sets: HashMap<&'static str, Vec<&'static str>>,
}

pub fn parse(table: &'static str) -> Result<Vec<Function>, String> {
    let (mut names, mut functions, mut section) = (Names::default(), Vec::new(), "");
    let mut lines = table.lines().filter(|line| !line.is_empty());
    while let Some(line) = lines.next() {
        let understood = match line.split_once(' ').unwrap_or((line, "")) {
            ("#", _) => Some(()),
            ("##", title) => {
                section = title;
                Some(())
            }
            (kind @ ("type" | "bits" | "set"), definition) => names.define(kind, definition),
            _ => lines.next().and_then(|body| names.expand(section, line, body.strip_prefix("    ")?, &mut functions)),
        };
        understood.ok_or_else(|| format!("cannot read this line of the table: {line}"))?;
    }
    Ok(functions)
}

impl Names {
    fn define(&mut self, kind: &str, definition: &'static str) -> Option<()> {
        let (name, value) = definition.split_once(" = ")?;
        match (kind, value.split_once(" as ")) {
            ("type", Some((spelling, basic))) => _ = self.types.insert(name, (spelling, self.types.get(basic)?.0)),
            ("type", None) => _ = self.types.insert(name, (value, value)),
            ("bits", _) => _ = self.bits.insert(name, value),
            _ => {
                let members = value.split(' ').flat_map(|word| self.sets.get(word).cloned().unwrap_or(vec![word]));
                self.sets.insert(name, members.collect());
            }
        }
        Some(())
    }

    fn expand(&self, section: &'static str, prototype: &str, body: &str, out: &mut Vec<Function>) -> Option<()> {
        let (head, rest) = prototype.split_once('(')?;
        let (parameters, mark) = rest.split_once(')')?;
        let (returns, name) = head.split_at(head.rfind([' ', '*'])? + 1);
        let [returns, name, parameters, body, size] = [returns, name, parameters, body, "1"].map(str::to_owned);
        let function = Function { section, returns, name, parameters, body, size, generic: None };
        let is_generic = mark != " plain" && function.is_public();
        for variant in with_and_without_context(function) {
            self.repeat(variant, is_generic, out)?;
        }
        Some(())
    }

    /// Replaces the first set in the name by each of its members, and then the next.
    fn repeat(&self, function: Function, is_generic: bool, out: &mut Vec<Function>) -> Option<()> {
        let Some((before, rest)) = function.name.split_once('{') else {
            out.push(function);
            return Some(());
        };
        let (set, after) = rest.split_once('}')?;
        for member in self.sets.get(set)? {
            let mut one = Function { name: format!("{before}{member}{after}"), ..function.clone() };
            if let Some((spelling, basic)) = self.types.get(member) {
                for text in [&mut one.returns, &mut one.parameters, &mut one.body] {
                    *text = text.replace("TYPE", spelling).replace("NAME", member);
                }
                one.size = format!("sizeof({spelling})");
                one.generic = is_generic.then(|| (format!("shmem{after}"), *basic));
            } else if let Some(bytes) = self.bits.get(member) {
                one.size = (*bytes).to_owned();
            } else {
                one.body = one.body.replace("WORD", member);
                one.generic = one.generic.map(|(name, basic)| (name.replace(&format!("{{{set}}}"), member), basic));
            }
            self.repeat(one, is_generic, out)?;
        }
        Some(())
    }
}

fn with_and_without_context(function: Function) -> Vec<Function> {
    let Function { name, parameters, body, .. } = &function;
    if !name.contains("[ctx_]") {
        return vec![function];
    }
    let body = format!("shmem_ctx_t ctx = SHMEM_CTX_DEFAULT; {body}");
    let parameters = format!("shmem_ctx_t ctx, {parameters}");
    let parameters = parameters.strip_suffix(", void").unwrap_or(&parameters).to_owned();
    vec![
        Function { name: name.replace("[ctx_]", ""), body, ..function.clone() },
        Function { name: name.replace("[ctx_]", "ctx_"), parameters, ..function.clone() },
    ]
}
