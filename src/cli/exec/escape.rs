//! The keys that leave a shell.

/// Watches the keys for `~.` at the start of a line, which leaves even a guest that has hung.
#[derive(Default)]
pub enum Escape {
    #[default]
    AtLineStart,
    AfterTilde,
    WithinLine,
}

impl Escape {
    /// The keys to pass on; `None` to leave.
    pub fn filter(&mut self, keys: &[u8]) -> Option<Vec<u8>> {
        let mut passed = Vec::with_capacity(keys.len() + 1);
        for &key in keys {
            match (&*self, key) {
                (Escape::AtLineStart, b'~') => {
                    *self = Escape::AfterTilde;
                    continue;
                }
                (Escape::AfterTilde, b'.') => return None,
                (Escape::AfterTilde, b'~') => {}
                (Escape::AfterTilde, _) => passed.push(b'~'),
                _ => {}
            }
            passed.push(key);
            *self = match key {
                b'\r' | b'\n' => Escape::AtLineStart,
                _ => Escape::WithinLine,
            };
        }
        Some(passed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tilde_and_a_dot_that_start_a_line_leave() {
        let mut escape = Escape::default();
        assert_eq!(escape.filter(b"~/a ~.\r~~.\r~").unwrap(), b"~/a ~.\r~.\r");
        assert_eq!(escape.filter(b"."), None);
    }
}
