//! The C and C++ text that the table stands for.

use std::collections::{BTreeMap, HashSet};

use crate::table::Function;

pub fn prototypes(functions: &[Function], prefix: &str) -> String {
    let public: Vec<_> = functions.iter().filter(|function| function.is_public()).collect();
    let mut text = String::new();
    for section in public.chunk_by(|a, b| a.section == b.section) {
        text += &format!("\n/* {} */\n", section[0].section);
        for Function { returns, name, parameters, .. } in section {
            text += &format!("{returns}{prefix}{name}({parameters});\n");
        }
    }
    text
}

/// Each function under its profiling name, with the usual name as a weak alias that a tool may replace.
pub fn definitions(functions: &[Function]) -> String {
    let define = |function: &Function| {
        let Function { returns, name, parameters, body, size, .. } = function;
        let body = body.replace("CALL(", &format!("CALL(\"{name}\", {size}, "));
        if !function.is_public() {
            return format!("{returns}{name}({parameters}) {{ {body} }}\n");
        }
        let alias = format!("{returns}{name}({parameters}) __attribute__((weak, alias(\"p{name}\")));");
        format!("{returns}p{name}({parameters}) {{ {body} }}\n{alias}\n")
    };
    functions.iter().map(define).collect()
}

/// For each generic name, one function for each basic type, with and without a context.
fn choices(functions: &[Function]) -> BTreeMap<&str, Vec<(&str, &Function)>> {
    let (mut choices, mut seen) = (BTreeMap::<_, Vec<_>>::new(), HashSet::new());
    for function in functions {
        if let Some((generic, basic)) = &function.generic
            && seen.insert((generic, basic, function.has_context()))
        {
            choices.entry(generic.as_str()).or_default().push((*basic, function));
        }
    }
    choices
}

pub fn generics(functions: &[Function]) -> String {
    let define = |(generic, choices): (&str, Vec<(&str, &Function)>)| {
        let select = |has_context| {
            let cases = choices.iter().filter(|(_, function)| function.has_context() == has_context);
            let cases: String = cases.map(|(basic, function)| format!(", {basic}: {}", function.name)).collect();
            (!cases.is_empty()).then(|| format!("\\\n    _Generic(POLYRAIL_SHMEM_OBJECT(__VA_ARGS__){cases})"))
        };
        let without = select(false).unwrap_or_default();
        let chosen = match select(true) {
            Some(with) => format!("POLYRAIL_SHMEM_IF_CTX({with}, {without}, __VA_ARGS__)"),
            None => without,
        };
        format!("#define {generic}(...) {chosen}(__VA_ARGS__)\n")
    };
    choices(functions).into_iter().map(define).collect()
}

pub fn overloads(functions: &[Function]) -> String {
    let mut text = String::new();
    for (generic, choices) in choices(functions) {
        // A few deprecated functions on `long` already have the generic name.
        let namesake = functions.iter().find(|function| function.name == generic);
        for (_, Function { returns, name, parameters, .. }) in choices {
            if namesake.is_none_or(|namesake| namesake.parameters != *parameters) {
                let arguments: Vec<_> = parameters.split(',').filter_map(|one| one.rsplit([' ', '*']).next()).collect();
                let arguments = arguments.join(", ");
                text += &format!("inline {returns}{generic}({parameters}) {{ return {name}({arguments}); }}\n");
            }
        }
    }
    text
}
