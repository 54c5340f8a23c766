//! Finds the root fields of every operation in a GraphQL request, whichever of them is to run.

use std::collections::{HashMap, HashSet};

use bluejay_core::executable::OperationDefinition as _;
use bluejay_core::{AsIter, OperationType};
use bluejay_parser::ast::executable::{ExecutableDocument, Selection, SelectionSet};
use bluejay_parser::ast::{Parse, ParseOptions};
use http::{Method, request};
use memchr::{memchr, memchr2};
use percent_encoding::percent_decode_str;
use postern_netpolicy::{Call, CallKind, Dialect, Operation};

use super::calls::{Batch, Object, Obstacle, Reading};

const KEYS: [&str; 4] = ["query", "operationName", "variables", "extensions"];
/// Of all the documents in a request, which bounds the time and memory that parsing takes.
const MAX_DOCUMENT_BYTES: usize = 256 << 10;
const MAX_DEPTH: usize = 100;
const TYPENAME: &str = "__typename";

pub(super) fn read(head: &request::Parts, body: &str) -> Result<Reading, Obstacle> {
    let query = head.uri.query().filter(|it| !it.is_empty());
    let documents = match (&head.method, query) {
        (&Method::POST, None) => Batch::parse(body)?
            .objects
            .iter()
            .map(document_in)
            .collect::<Result<_, _>>()?,
        (&Method::GET, Some(query)) => vec![document_in_url(query)?],
        (_, None) => Vec::new(),
        (_, Some(_)) => return Err("only a GET may have parameters in its URL".into()),
    };
    if documents.iter().map(String::len).sum::<usize>() > MAX_DOCUMENT_BYTES {
        return Err(format!(
            "its query is over {} KiB; move data into variables",
            MAX_DOCUMENT_BYTES >> 10
        ));
    }
    let mut reading = Reading::empty(Dialect::GraphQl);
    for document in documents {
        reading
            .operations
            .extend(root_fields(&document)?.into_iter().map(Operation::Call));
    }
    let writes = |it: &Operation| it.call().is_some_and(|call| call.kind() != CallKind::Query);
    if head.method == Method::GET && reading.operations.iter().any(writes) {
        return Err("only a query can be sent by GET".into());
    }
    Ok(reading)
}

fn document_in(request: &Object<'_>) -> Result<String, Obstacle> {
    request.check_keys(&KEYS)?;
    // Any other may name a stored document, which would run in place of this one.
    if let Some(extensions) = request.get("extensions") {
        Object::parse(extensions.get())?.check_keys(&["clientLibrary"])?;
    }
    request.text("query")?.ok_or_else(no_query)
}

fn document_in_url(query: &str) -> Result<String, Obstacle> {
    let mut parameters = HashMap::new();
    for pair in query.split('&') {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        // Some servers split at a semicolon too.
        if !KEYS[..3].contains(&name)
            || value.contains(';')
            || parameters.insert(name, value).is_some()
        {
            return Err(
                "its URL may have `query`, `operationName` and `variables`, each once".into(),
            );
        }
    }
    let encoded = parameters
        .get("query")
        .ok_or_else(no_query)?
        .replace('+', " ");
    let starts_with_hex =
        |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    let decoded = percent_decode_str(&encoded).decode_utf8().ok();
    let decoded = decoded.filter(|_| encoded.split('%').skip(1).all(starts_with_hex));
    Ok(decoded.ok_or("its URL has an invalid escape")?.into_owned())
}

fn no_query() -> Obstacle {
    "it has no `query`, and a stored one cannot be read".into()
}

fn root_fields(text: &str) -> Result<Vec<Call>, Obstacle> {
    check_line_ends(text)?;
    check_block_strings(text)?;
    let options = ParseOptions {
        // It counts a field and its selections apart.
        max_depth: 2 * MAX_DEPTH,
        ..ParseOptions::default()
    };
    let document = ExecutableDocument::parse_with_options(text, options).result.map_err(|_| {
        format!("its query is not made of valid GraphQL operations and fragments, or is nested over {MAX_DEPTH} deep")
    })?;
    let mut fragments = HashMap::new();
    for fragment in document.fragment_definitions() {
        if fragments
            .insert(fragment.name().as_ref(), fragment.selection_set())
            .is_some()
        {
            return Err("it defines a fragment twice".into());
        }
    }
    let roots = document.operation_definitions().iter().map(|operation| {
        let kind = match operation.as_ref().operation_type() {
            OperationType::Query => CallKind::Query,
            OperationType::Mutation => CallKind::Mutation,
            OperationType::Subscription => CallKind::Subscription,
        };
        (kind, operation.selection_set())
    });
    let mut calls = collect_fields(roots.collect(), &fragments)?;
    // Clients add it unasked, and it does nothing.
    if calls.iter().any(|call| call.name() != TYPENAME) {
        calls.retain(|call| call.name() != TYPENAME);
    }
    if calls.is_empty() {
        return Err("it has no operation".into());
    }
    Ok(calls)
}

/// Whatever their directives and type conditions say.
fn collect_fields<'a>(
    mut pending: Vec<(CallKind, &'a SelectionSet<'a>)>,
    fragments: &HashMap<&str, &'a SelectionSet<'a>>,
) -> Result<Vec<Call>, Obstacle> {
    let mut calls = Vec::new();
    let mut spread = HashSet::new();
    while let Some((kind, set)) = pending.pop() {
        for selection in set.iter() {
            match selection {
                Selection::Field(field) => calls.push(
                    Call::new(kind, field.name().as_ref()).map_err(|error| error.to_string())?,
                ),
                Selection::InlineFragment(fragment) => {
                    pending.push((kind, fragment.selection_set()))
                }
                Selection::FragmentSpread(fragment) => {
                    let name: &str = fragment.name().as_ref();
                    let set = fragments
                        .get(name)
                        .ok_or("it uses a fragment that it does not define")?;
                    if spread.insert((kind, name)) {
                        pending.push((kind, set));
                    }
                }
            }
        }
    }
    Ok(calls)
}

/// Parsers differ on which characters end a comment, and on whether a NUL ends the text.
fn check_line_ends(text: &str) -> Result<(), Obstacle> {
    let is_ambiguous = |(at, c): (usize, char)| match c {
        '\t' | '\n' => false,
        '\r' => !text[at..].starts_with("\r\n"),
        _ => c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}'),
    };
    if text.char_indices().any(is_ambiguous) {
        return Err("its query has a control character; pass such text as a variable".into());
    }
    Ok(())
}

/// Parsers differ on where one ends that has quotes or backslashes, and old ones know none.
fn check_block_strings(text: &str) -> Result<(), Obstacle> {
    const DELIMITER: &[u8] = b"\"\"\"";
    let mut rest = text.as_bytes();
    while let Some(start) = memchr2(b'"', b'#', rest) {
        rest = match &rest[start..] {
            [b'#', comment @ ..] => from(comment, memchr(b'\n', comment)),
            [b'"', b'"', b'"', block @ ..] => from(block, memchr2(b'"', b'\\', block))
                .strip_prefix(DELIMITER)
                .filter(|after| !after.starts_with(b"\""))
                .ok_or("a block string has a quote or a backslash; pass it as a variable")?,
            string => past_string(&string[1..]),
        };
    }
    Ok(())
}

fn past_string(mut rest: &[u8]) -> &[u8] {
    loop {
        match from(rest, memchr2(b'"', b'\\', rest)) {
            [b'\\', _, after @ ..] => rest = after,
            end => return end.get(1..).unwrap_or_default(),
        }
    }
}

fn from(bytes: &[u8], found: Option<usize>) -> &[u8] {
    &bytes[found.unwrap_or(bytes.len())..]
}
