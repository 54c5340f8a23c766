//! Finds the root fields of every operation in a GraphQL request, whichever of them is to run.

use std::collections::{HashMap, HashSet};

use apollo_parser::cst::{self, CstNode, Definition, Selection, SelectionSet};
use apollo_parser::{Parser, SyntaxKind};
use http::{Method, request};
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

pub(crate) fn root_fields(text: &str) -> Result<Vec<Call>, Obstacle> {
    check_line_ends(text)?;
    let tree = Parser::new(text).recursion_limit(MAX_DEPTH).parse();
    if let Some(error) = tree.errors().next() {
        return Err(format!(
            "its query is not valid GraphQL at byte {}, or is nested over {MAX_DEPTH} deep",
            error.index()
        ));
    }
    let document = tree.document();
    if text.contains("\"\"\"") {
        check_block_strings(&document)?;
    }
    let mut roots = Vec::new();
    let mut fragments = HashMap::new();
    for definition in document.definitions() {
        match definition {
            Definition::OperationDefinition(operation) => {
                roots.push((kind_of(&operation), operation.selection_set()))
            }
            Definition::FragmentDefinition(fragment) => {
                if fragments
                    .insert(
                        name_of(fragment.fragment_name().and_then(|it| it.name()))?,
                        fragment.selection_set(),
                    )
                    .is_some()
                {
                    return Err("it defines a fragment twice".into());
                }
            }
            _ => return Err("it has more than operations and fragments".into()),
        }
    }
    let mut calls = collect_fields(roots, &fragments)?;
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
fn collect_fields(
    mut pending: Vec<(CallKind, Option<SelectionSet>)>,
    fragments: &HashMap<String, Option<SelectionSet>>,
) -> Result<Vec<Call>, Obstacle> {
    let mut calls = Vec::new();
    let mut spread = HashSet::new();
    while let Some((kind, set)) = pending.pop() {
        for selection in set.ok_or("it selects nothing")?.selections() {
            match selection {
                Selection::Field(field) => calls.push(
                    Call::new(kind, &name_of(field.name())?).map_err(|error| error.to_string())?,
                ),
                Selection::InlineFragment(fragment) => {
                    pending.push((kind, fragment.selection_set()))
                }
                Selection::FragmentSpread(fragment) => {
                    let name = name_of(fragment.fragment_name().and_then(|it| it.name()))?;
                    let set = fragments
                        .get(&name)
                        .ok_or("it uses a fragment that it does not define")?;
                    if spread.insert((kind, name)) {
                        pending.push((kind, set.clone()));
                    }
                }
            }
        }
    }
    Ok(calls)
}

fn kind_of(operation: &cst::OperationDefinition) -> CallKind {
    match operation.operation_type() {
        Some(kind) if kind.mutation_token().is_some() => CallKind::Mutation,
        Some(kind) if kind.subscription_token().is_some() => CallKind::Subscription,
        _ => CallKind::Query,
    }
}

fn name_of(name: Option<cst::Name>) -> Result<String, Obstacle> {
    let token = name.and_then(|it| it.ident_token());
    Ok(token.ok_or("a name is missing")?.text().to_owned())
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
fn check_block_strings(document: &cst::Document) -> Result<(), Obstacle> {
    let tokens = document
        .syntax()
        .descendants_with_tokens()
        .filter_map(|it| it.into_token());
    for token in tokens.filter(|it| it.kind() == SyntaxKind::STRING) {
        let inside = token
            .text()
            .strip_prefix("\"\"\"")
            .and_then(|it| it.strip_suffix("\"\"\""));
        if inside.is_some_and(|it| it.contains(['"', '\\'])) {
            return Err("a block string has a quote or a backslash; pass it as a variable".into());
        }
    }
    Ok(())
}
