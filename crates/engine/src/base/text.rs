//! Keeping outside text, such as keys and peers' names, from steering whatever shows it.

use std::borrow::Cow;

/// Whether a character can neither steer a terminal, nor end a line, nor reorder one.
pub fn is_plain(character: char) -> bool {
    let is_bidi =
        matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    !(character.is_control() || is_bidi || matches!(character, '\u{2028}' | '\u{2029}'))
}

/// Writes the characters that are not plain as Rust's escapes.
pub fn plain(text: &str) -> Cow<'_, str> {
    if text.chars().all(is_plain) {
        return text.into();
    }
    text.chars().map(|it| if is_plain(it) { it.to_string() } else { it.escape_default().to_string() }).collect()
}
