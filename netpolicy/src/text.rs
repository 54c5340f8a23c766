//! Showing text that others wrote.

/// Characters that move the cursor, reorder a line or cannot be seen.
pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{200b}' | '\u{feff}')
}

/// The text with everything escaped that a terminal would act on or hide.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) || (c.is_whitespace() && c != ' ') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// The text in backticks for a message, cut if it is long.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((cut, _)) => format!("`{}…`", printable(&text[..cut])),
        None => format!("`{}`", printable(text)),
    }
}

/// The text as a YAML scalar that is safe in both block and flow style.
pub(crate) fn yaml_scalar(text: &str) -> String {
    let plain = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && !text.ends_with(':')
        && !text.eq_ignore_ascii_case("null")
        && (text.bytes()).all(|b| b.is_ascii_alphanumeric() || b"-_.:/".contains(&b));
    if plain {
        text.into()
    } else {
        serde_json::Value::from(text).to_string()
    }
}

/// The choice that `word` most likely misspells.
pub(crate) fn closest<'a>(
    word: &str,
    choices: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let word: String = word.chars().take(64).collect::<String>().to_lowercase();
    let distance = |choice: &str| strsim::osa_distance(&word, &choice.to_lowercase());
    choices
        .into_iter()
        .map(|choice| (distance(choice), choice))
        .filter(|(distance, choice)| *distance <= choice.len().div_ceil(3))
        .min()
        .map(|(_, choice)| choice)
}
