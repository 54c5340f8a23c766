//! Errors as pages for people and as JSON for programs.

use anyhow::Result;
use postern_proxy::{AGENT_PORT, Listener, WakeError};
use serde_json::json;

use crate::links::link;
use crate::support::{Fixture, PORT, all, json, next_request, with};

const HOSTILE: &str = "<img src=x>\"'&\x1b";

#[tokio::test]
async fn a_cap_and_a_freeze_are_told_in_a_visitors_words() -> Result<()> {
    let ingress = Fixture::start().await?;
    let visit = || ingress.fetch(with(ingress.request("/"), "accept: text/html"));
    ingress.sandbox.state().refusal = Some(WakeError::OverLimit {
        code: "cap_reached",
    });
    assert!(
        visit()
            .await?
            .body()
            .contains("<h1>This sandbox cannot wake now")
    );

    ingress.sandbox.state().refusal = None;
    let listener = ingress.sandbox.listen(PORT).await?;
    let interrupt = async {
        let (guest, _) = next_request(&listener).await?;
        ingress.sandbox.freeze();
        Ok(guest)
    };
    let (page, _guest) = tokio::try_join!(visit(), interrupt)?;
    assert!(page.body().contains("<h1>The sandbox went to sleep"));
    Ok(())
}

#[tokio::test]
async fn a_closed_port_lists_the_open_ones_with_their_names_as_text() -> Result<()> {
    let ingress = Fixture::start().await?;
    let listener = |port, address: &str, process: &str| Listener {
        port,
        address: address.parse().unwrap(),
        process: Some(process.into()),
    };
    ingress.sandbox.state().listeners = Some(vec![
        listener(8080, "0.0.0.0", HOSTILE),
        listener(8080, "::", HOSTILE),
        listener(AGENT_PORT, "0.0.0.0", "agent"),
        listener(5173, "::1", "node"),
    ]);
    let page = ingress
        .fetch(with(ingress.request("/"), "accept: text/html,*/*"))
        .await?;
    assert_eq!(page.status(), 502);
    assert!(all(&page, "content-security-policy")[0].starts_with("default-src 'none'"));
    assert!(
        page.body()
            .contains("href=\"http://5173-first.sandboxes.test/\"")
    );
    assert!(
        page.body()
            .contains("&#60;img src=x&#62;&#34;&#39;&#38;\u{fffd}")
    );

    ingress.sandbox.state().ingress.hides_loopback = true;
    let answer = json(&ingress.fetch(ingress.request("/")).await?)?;
    let expected = json!([{"port": 8080, "address": "0.0.0.0", "process": HOSTILE}]);
    assert_eq!(
        (&answer["port"], &answer["listening"]),
        (&json!(PORT), &expected)
    );
    Ok(())
}

#[tokio::test]
async fn names_and_paths_from_a_request_are_text() -> Result<()> {
    let ingress = Fixture::start().await?;
    let cookie = ingress.sign_in(PORT, &link("/")).await?;
    let by_name = http::Request::get("/").header("host", "sandboxes.test");
    let by_name = with(by_name, "e2b-sandbox-port: 80 | e2b-sandbox-id: <b>'");
    let by_path = ingress
        .anonymous(PORT, "//other.test/\"'&b")
        .header("cookie", cookie);
    for (request, expected) in [
        (by_name, "sandbox &#60;b&#62;&#39; "),
        (
            by_path,
            "href=\"http://3000-first.sandboxes.test//other.test/&#34;&#39;&#38;b\"",
        ),
    ] {
        let request = with(request, "accept: text/html | sec-fetch-site: same-site");
        let page = ingress.fetch(request).await?;
        assert!(page.body().contains(expected), "{}", page.body());
    }
    Ok(())
}
