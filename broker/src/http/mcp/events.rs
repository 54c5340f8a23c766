//! Splits a stream of server-sent events, in time linear in its length.

/// The event that is still arriving.
#[derive(Default)]
pub(crate) struct Events {
    /// Its whole lines end in `\n`, however they were sent.
    text: Vec<u8>,
    line_start: usize,
    follows_return: bool,
}

/// Its lines, each ended by `\n`, and the empty one.
pub(crate) struct Event(pub Vec<u8>);

impl Events {
    pub fn len(&self) -> usize {
        self.text.len()
    }

    /// The events that these bytes complete. A comment between events counts as one, since it is
    /// sent to keep the stream open.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Vec<Event> {
        let mut events = Vec::new();
        while let Some(&first) = bytes.first() {
            if std::mem::take(&mut self.follows_return) && first == b'\n' {
                bytes = &bytes[1..];
                continue;
            }
            let Some(end) = memchr::memchr2(b'\r', b'\n', bytes) else {
                self.text.extend_from_slice(bytes);
                break;
            };
            self.text.extend_from_slice(&bytes[..end]);
            let is_last = self.text.len() == self.line_start || self.text.starts_with(b":");
            self.text.push(b'\n');
            self.follows_return = bytes[end] == b'\r';
            bytes = &bytes[end + 1..];
            if is_last {
                events.push(Event(std::mem::take(&mut self.text)));
            }
            self.line_start = self.text.len();
        }
        events
    }
}

impl Event {
    /// The values of the lines with this name, joined as a client does.
    pub fn field(&self, name: &str) -> Option<String> {
        let values = self.lines().filter_map(|line| value_of(line, name));
        String::from_utf8(Vec::from_iter(values).join(&b'\n')).ok()
    }

    pub fn with_data(&self, data: &str) -> Event {
        let mut text = Vec::new();
        for line in self.lines().filter(|line| value_of(line, "data").is_none()) {
            text.extend([line, b"\n"].concat());
        }
        for line in data.split('\n') {
            text.extend([b"data: ", line.as_bytes(), b"\n"].concat());
        }
        text.push(b'\n');
        Event(text)
    }

    fn lines(&self) -> impl Iterator<Item = &[u8]> {
        self.0
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.is_empty())
    }
}

fn value_of<'a>(line: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let value = line.strip_prefix(name.as_bytes())?.strip_prefix(b":")?;
    Some(value.strip_prefix(b" ").unwrap_or(value))
}
