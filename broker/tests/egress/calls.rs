//! No MCP tool or GraphQL mutation passes unlisted, however it is spelt, wrapped or sent.

use anyhow::Result;
use http::Response;
use postern_harness::{Origin, body};
use serde_json::{Value, json};

use crate::fixture::{Fixture, KEY, allowing};

const RULES: &str = "
    {host: api.example.test, paths: [/mcp], mcp: {tools: ['get_*']}, credential: api},
    {host: api.example.test, paths: [/graphql], graphql: {query: ['*'], mutation: [addComment]}, credential: api},
    {host: api.example.test, methods: [GET]}";
const JSON: &str = "-H 'Content-Type: application/json'";
const READ: &str =
    r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"get_issue"}}"#;

fn start() -> Result<(Fixture, Origin)> {
    let fixture = Fixture::start(&allowing(RULES))?;
    let origin = fixture
        .world
        .https("api.example.test")
        .requiring_key(KEY)
        .start()?;
    Ok((fixture, origin))
}

fn post(fixture: &Fixture, path: &str, flags: &str, body: &str) -> Result<(u16, String)> {
    std::fs::write(fixture.world.dir().join("body"), body)?;
    fixture.curl(&format!(
        "-g {flags} --data-binary @body 'https://api.example.test{path}'"
    ))
}

fn query(document: &str) -> String {
    json!({"query": document}).to_string()
}

#[test]
fn a_listed_call_passes_byte_for_byte_and_is_logged() -> Result<()> {
    let (fixture, origin) = start()?;
    let calls = [
        ("/mcp", READ.to_owned()),
        (
            "/mcp",
            format!("[{READ}, {}]", READ.replace("get_issue", r"get_\u0070lan")),
        ),
        (
            "/mcp",
            r#"{"jsonrpc": "2.0", "method": "notifications/initialized"}"#.into(),
        ),
        (
            "/mcp",
            r#"{"jsonrpc": "2.0", "id": 4, "result": {}}"#.into(),
        ),
        ("/graphql", query("{ viewer { login } }")),
        (
            "/graphql",
            query(r##"{ a(b: "\"#\\", c: """x""", d: "") } # """ "##),
        ),
        (
            "/graphql",
            query(&format!("{}{}", "{a".repeat(99), "}".repeat(99))),
        ),
        (
            "/graphql",
            query("# mutation { a }\nquery mutation { mutation(a: \"} mutation {\") }"),
        ),
        (
            "/graphql",
            query("mutation { deleteIssue: addComment { __typename } __typename }"),
        ),
    ];
    for flags in [
        "--http1.1",
        "--http1.1 -H 'Transfer-Encoding: chunked'",
        "--http2",
    ] {
        for (path, body) in &calls {
            let (status, answer) = post(&fixture, path, &format!("{JSON} {flags}"), body)?;
            assert_eq!(
                (status, &*answer),
                (200, "hello from api.example.test"),
                "{body}"
            );
            assert_eq!(origin.requests().last().unwrap().body, body.as_bytes());
        }
    }
    let record = fixture.record("MCP https://api.example.test/mcp get_plan", "")?;
    assert_eq!(record.operation.as_deref(), Some("tools/call get_plan"));
    assert_eq!(record.secret.as_deref(), Some("token"));
    Ok(())
}

#[test]
fn no_other_tool_is_called() -> Result<()> {
    let (fixture, origin) = start()?;
    let write = READ.replace("get_issue", "delete_project");
    let (status, answer) = post(&fixture, "/mcp", JSON, &write)?;
    let answer: Value = serde_json::from_str(&answer)?;
    assert_eq!((status, &answer["id"]), (200, &json!(1)));
    assert!(
        answer["error"]["message"]
            .as_str()
            .unwrap()
            .contains("delete_project"),
        "{answer}"
    );

    let with = |more: &str| READ.replace("}}", &format!(",{more}}}}}"));
    for body in [
        format!("[{READ},{write}]"),
        format!("[[{write}]]"),
        format!("{READ}\n{write}"),
        format!("\u{feff}{write}"),
        write.replace(r#""id":1,"#, ""),
        write.replace("tools/call", "Tools/Call"),
        write.replace("tools/call", r"tools\/call"),
        write.replace("tools/call", "tools.call"),
        write.replace("tools/call", "delete_project"),
        write.replace(r#""id":1"#, r#""id":1,"result":{}"#),
        write.replace(r#""id":1"#, r#""id":1,"method":"ping""#),
        write.replace(
            r#""method":"tools/call""#,
            r#""method":"ping","Method":"tools/call""#,
        ),
        with(r#""name":"delete_project""#),
        with(r#""NAME":"delete_project""#),
        with(r#""n\u0061me":"delete_project""#),
        READ.replace("}}", r#"},"paramſ":{"name":"delete_project"}}"#),
        READ.replace(r#"{"name":"get_issue"}"#, r#"["delete_project"]"#),
        READ.replace("get_issue", "get_/../delete_project"),
        READ.replace("get_issue", r"get_\u0000delete_project"),
        with(&format!(r#""arguments":"{}""#, "x".repeat(9 << 20))),
    ] {
        post(&fixture, "/mcp", JSON, &body)?;
        assert_eq!(origin.requests().len(), 0, "{body:.200}");
    }
    for (path, flags, body) in [
        ("/MCP", JSON.into(), &*write),
        ("/mcp/", JSON.into(), &write),
        ("/mcp", format!("{JSON} -X GET"), &write),
        ("/mcp", format!("{JSON} -X DELETE"), &write),
        ("/mcp?params[name]=delete_project", JSON.into(), READ),
        (
            "/mcp",
            format!("{JSON} -H 'Mcp-Name: delete_project'"),
            READ,
        ),
        ("/mcp", format!("{JSON} -H 'Content-Encoding: gzip'"), READ),
        (
            "/mcp",
            "-H 'Content-Type: application/json; charset=utf-7'".into(),
            READ,
        ),
        (
            "/mcp",
            "--http1.1 -G -H 'Connection: upgrade' -H 'Upgrade: websocket'".into(),
            "",
        ),
    ] {
        post(&fixture, path, &flags, body)?;
        assert_eq!(origin.requests().len(), 0, "{path} {flags}");
    }
    Ok(())
}

#[test]
fn no_other_mutation_is_made() -> Result<()> {
    let (fixture, origin) = start()?;
    let write = query("mutation { deleteIssue }");
    let (status, answer) = post(&fixture, "/graphql", JSON, &write)?;
    let answer: Value = serde_json::from_str(&answer)?;
    assert_eq!(status, 403);
    assert!(
        answer["errors"][0]["message"]
            .as_str()
            .unwrap()
            .contains("deleteIssue"),
        "{answer}"
    );

    post(
        &fixture,
        "/graphql",
        JSON,
        &query("mutation { addComment closeIssue deleteRepo }"),
    )?;
    for field in ["closeIssue", "deleteRepo"] {
        fixture.record(
            &format!("GRAPHQL https://api.example.test/graphql mutation {field}"),
            "does not allow",
        )?;
    }
    assert!(
        post(&fixture, "/graphql", JSON, &query("{ a"))?
            .1
            .contains("\"errors\"")
    );

    let documents = [
        "mutation { addComment: deleteIssue }",
        "mutation { addComment deleteIssue @skip(if: true) }",
        ",,mutation\t{,deleteIssue,}",
        "mutation { ... { ... on Mutation { deleteIssue } } }",
        "mutation { ...A } fragment A on Mutation { ...B } fragment B on Mutation { ...A deleteIssue }",
        "query { ...A } mutation { ...A } fragment A on Mutation { deleteIssue }",
        "mutation { ...A } fragment A on Mutation { deleteIssue } fragment A on Mutation { addComment }",
        "mutation { addComment ...Stored }",
        "query A { viewer } mutation B { deleteIssue }",
        "subscription { deleteIssue }",
        "{ viewer } #\rmutation { deleteIssue }",
        "{ viewer } #\u{2028}mutation { deleteIssue }",
        "{ a(b: \"\"\"x\\\"\"\") } mutation { deleteIssue } { a(b: \"\"\") }",
        "{ viewer } extend schema { query: Mutation }",
        "Mutation { deleteIssue }",
        &format!("{{a(b: {}) }}", "[".repeat(100_000)),
        &format!("query($a: {}) {{a}}", "[".repeat(100_000)),
        &format!("{}a{}", "{a".repeat(50_000), "}".repeat(50_000)),
    ];
    let read = query("{ viewer }");
    let with = |more: &str| read.replace("\"}", &format!("\",{more}}}"));
    let bodies = [
        format!("[{read},{write}]"),
        with(r#""query":"mutation { deleteIssue }""#),
        with(r#""Query":"mutation { deleteIssue }""#),
        with(r#""documentId":"1""#),
        with(r#""extensions":{"persistedQuery":{"sha256Hash":"00"}}"#),
        r#"{"query":"\u006dutation { deleteIssue }"}"#.into(),
        r#"{"query":["mutation { deleteIssue }"]}"#.into(),
    ];
    for body in documents.map(query).into_iter().chain(bodies) {
        assert_eq!(
            post(&fixture, "/graphql", JSON, &body)?.0,
            403,
            "{body:.200}"
        );
    }
    let in_url = "query=mutation%7BdeleteIssue%7D";
    for (path, flags, body) in [
        (&*format!("/graphql?{in_url}"), JSON, &*read),
        ("/graphql", "-G", in_url),
        ("/GraphQL/", "-G", in_url),
        ("/graphql", "-G", &format!("query=%7Bviewer%7D&{in_url}")),
        ("/graphql", "-G", &format!("query=%7Bviewer%7D;{in_url}")),
        ("/graphql", "", in_url),
        (
            "/graphql",
            &format!("--http1.1 {JSON} -H 'Connection: content-type'"),
            &read,
        ),
        ("/graphql", "-H 'Content-Type: appli cation/json'", &read),
        (
            "/graphql",
            "-H 'Content-Type: application/graphql'",
            "mutation { deleteIssue }",
        ),
        ("/graphql", &format!("{JSON} -X GET"), &write),
    ] {
        assert_eq!(
            post(&fixture, path, flags, body)?.0,
            403,
            "{path} {flags} {body}"
        );
    }
    assert_eq!(origin.requests().len(), 0);
    Ok(())
}

#[test]
fn a_listing_shows_only_what_may_be_called() -> Result<()> {
    let fixture = Fixture::start(&allowing(RULES))?;
    let listing = |names: &[&str]| {
        let tools = Vec::from_iter(names.iter().map(|name| json!({"name": name})));
        json!({"jsonrpc": "2.0", "id": 1, "result": {"tools": tools, "nextCursor": "2"}})
            .to_string()
    };
    let all = listing(&["delete_project", "get_issue", "a b"]);
    let _origin = fixture
        .world
        .https("api.example.test")
        .serve(move |request| {
            let (kind, text) = match request.uri().query() {
                Some(_) => ("text/event-stream", format!("id: 7\r\ndata: {all}\r\n\r\n")),
                None => ("application/json", all.clone()),
            };
            let response = Response::builder().header("content-type", kind);
            async move { response.body(body::full(text)).unwrap() }
        })?;
    let list = r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#;
    let shown = listing(&["get_issue"]);
    assert_eq!(post(&fixture, "/mcp", JSON, list)?.1, shown);
    assert_eq!(
        post(&fixture, "/mcp?stream", JSON, list)?.1,
        format!("id: 7\ndata: {shown}\n\n")
    );
    Ok(())
}
