//! The log: reading `POLYRAIL_LOG`, and writing lines to standard error.

use std::io::Write;

use log::LevelFilter;

use super::text::plain;

pub(crate) const VARIABLE: &str = "POLYRAIL_LOG";

/// Logs a fall-back the first time that this process takes it. Each lane or region would otherwise repeat it.
macro_rules! log_once {
    ($level:ident, $($message:tt)*) => {{
        static LOGGED: std::sync::Once = std::sync::Once::new();
        LOGGED.call_once(|| log::$level!($($message)*));
    }};
}
pub(crate) use log_once;

/// Which lines are shown.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Filter {
    /// For the modules that are not named.
    level: LevelFilter,
    modules: Vec<(String, LevelFilter)>,
}

impl Default for Filter {
    fn default() -> Self {
        Self { level: LevelFilter::Warn, modules: Vec::new() }
    }
}

impl Filter {
    /// Reads a list such as `info,polyrail_store=debug`. The logger's own parser would take a misspelt level for the
    /// name of a module, and then show nothing at all.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut filter = Self::default();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            match entry.split_once('=') {
                Some((module, level)) => filter.modules.push((module_of(module.trim())?, level_of(level.trim())?)),
                None if entry.starts_with("polyrail") => filter.modules.push((module_of(entry)?, LevelFilter::Trace)),
                None => filter.level = level_of(entry)?,
            }
        }
        Ok(filter)
    }
}

fn level_of(text: &str) -> Result<LevelFilter, String> {
    if text.eq_ignore_ascii_case("warning") {
        return Ok(LevelFilter::Warn);
    }
    text.parse().map_err(|_| format!("{text:?} is not a level; the levels are off, error, warn, info, debug and trace"))
}

fn module_of(text: &str) -> Result<String, String> {
    // A crate's name has hyphens where its module's has underscores.
    let module = text.replace('-', "_");
    if module.is_empty() || !module.chars().all(|it| it.is_ascii_alphanumeric() || it == '_' || it == ':') {
        return Err(format!("{text:?} is not the name of a module, such as polyrail_store"));
    }
    Ok(module)
}

/// Sends Polyrail's log to standard error, filtered by `POLYRAIL_LOG` (default `warn`).
/// A program with a logger of its own for the `log` crate need not call this, and keeps that logger if it does.
///
/// A filter that makes no sense leaves the default here, and is an error of [`Settings::from_env`](crate::Settings::from_env).
pub fn init_logging() {
    let filter = Filter::parse(&std::env::var(VARIABLE).unwrap_or_default()).unwrap_or_default();
    let mut builder = env_logger::Builder::new();
    builder.filter_level(filter.level);
    for (module, level) in &filter.modules {
        builder.filter_module(module, *level);
    }
    builder.format(|out, record| {
        let (time, message) = (out.timestamp_millis(), record.args().to_string());
        writeln!(out, "[{time} {:<5} {}] {}", record.level(), record.target(), plain(&message))
    });
    _ = builder.try_init();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_are_read_in_any_case_and_modules_leave_the_others_at_warn() {
        for text in ["", "warn", "warning", " WARNING "] {
            assert_eq!(Filter::parse(text), Ok(Filter::default()), "{text}");
        }
        let store = |level| vec![("polyrail_store".to_owned(), level)];
        for (text, level, modules) in [
            ("Debug", LevelFilter::Debug, Vec::new()),
            ("polyrail_store=debug", LevelFilter::Warn, store(LevelFilter::Debug)),
            ("off, polyrail-store = Warning", LevelFilter::Off, store(LevelFilter::Warn)),
            ("polyrail_store", LevelFilter::Warn, store(LevelFilter::Trace)),
        ] {
            assert_eq!(Filter::parse(text), Ok(Filter { level, modules }), "{text}");
        }
    }

    #[test]
    fn anything_else_is_an_error_that_names_it() {
        for (text, culprit) in
            [("verbose", "verbose"), ("2", "2"), ("info,polyrail=loud", "loud"), ("a b=info", "a b"), ("=info", "")]
        {
            let error = Filter::parse(text).unwrap_err();
            assert!(error.starts_with(&format!("{culprit:?} is not")), "{error}");
        }
    }
}
