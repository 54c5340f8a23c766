//! A browser sends its cookie whichever page asks. Only the right pages get anything for it.

use anyhow::Result;
use http::Response;
use postern_harness::body;
use postern_proxy::{AGENT_PORT, Link, Settings};

use crate::links::{behind_tls, link};
use crate::support::{DOMAIN, Fixture, PORT, all, echo, with};

/// Spells out a row of the tables below.
fn headers(row: &str, scheme: &str) -> String {
    row.replace("OWN", &format!("{scheme}://3000-first.{DOMAIN}"))
        .replace("SIBLING", &format!("{scheme}://8080-first.{DOMAIN}"))
        .replace("HOSTILE", &format!("{scheme}://3000-second.{DOMAIN}"))
        .replace(
            "WINDOW",
            "sec-fetch-mode: navigate | sec-fetch-dest: document",
        )
        .replace("FRAME", "sec-fetch-mode: navigate | sec-fetch-dest: iframe")
        .replace("site: ", "sec-fetch-site: ")
}

async fn judge(ingress: &Fixture, scheme: &str, rows: &[(u16, &str, &str)]) -> Result<()> {
    ingress.sandbox.serve_http(PORT, echo).await?;
    let cookie = ingress.sign_in(PORT, &link("/")).await?;
    for &(status, method, row) in rows {
        let before = ingress.sandbox.state().leases_asked;
        let request = ingress
            .anonymous(PORT, "/")
            .method(method)
            .header("cookie", &cookie);
        let request = request.header("user-agent", "Mozilla/5.0");
        let response = ingress.fetch(with(request, &headers(row, scheme))).await?;
        assert_eq!(response.status(), status, "{method} {row}");
        assert_eq!(ingress.sandbox.state().leases_asked > before, status == 200);
    }
    Ok(())
}

#[tokio::test]
async fn a_cookie_counts_only_for_the_ports_own_pages_and_the_person() -> Result<()> {
    let frame_ancestors = vec!["https://*.test".parse().unwrap()];
    let ingress = Fixture::with_settings(Settings {
        frame_ancestors,
        ..behind_tls()
    })
    .await?;
    #[rustfmt::skip]
    let rows = [
        (200, "GET", "site: none | WINDOW"),
        (200, "GET", "site: same-origin | sec-fetch-mode: no-cors"),
        (200, "POST", "site: same-origin | origin: null | WINDOW"),
        (200, "GET", "origin: OWN"),
        (200, "GET", "site: cross-site | WINDOW | referer: https://id.example/callback"),
        (200, "GET", "site: cross-site | WINDOW | sec-fetch-user: ?1"),
        (200, "GET", "site: same-site | WINDOW | referer: SIBLING/"),
        (200, "GET", "site: cross-site | FRAME | referer: https://app.test/"),
        (403, "GET", "origin: HOSTILE"),
        (403, "GET", "origin: null"),
        (403, "GET", "origin: http://3000-first.sandboxes.test"),
        (403, "GET", "origin: OWN.other.example"),
        (403, "GET", "site: same-site | origin: SIBLING"),
        (403, "GET", "site: same-site | sec-fetch-mode: no-cors"),
        (403, "GET", "site: same-site | sec-fetch-mode: no-cors | referer: OWN/"),
        (403, "GET", "site: same-site | sec-fetch-mode: no-cors | upgrade-insecure-requests: 1"),
        (403, "POST", "site: same-site | WINDOW | origin: null | sec-fetch-user: ?1"),
        (403, "POST", "site: cross-site | WINDOW | origin: https://app.test"),
        (403, "GET", "site: same-site | WINDOW | referer: HOSTILE/ | sec-fetch-user: ?1"),
        (403, "GET", "site: same-site | WINDOW"),
        (403, "GET", "site: none | WINDOW | sec-purpose: prefetch"),
        (403, "GET", "site: same-site | FRAME | referer: HOSTILE/"),
        (403, "GET", "site: cross-site | FRAME | referer: https://other.example/"),
        (403, "GET", "site: cross-site | FRAME | sec-fetch-user: ?1"),
    ];
    judge(&ingress, "https", &rows).await
}

#[tokio::test]
async fn without_fetch_metadata_a_browser_must_name_the_page() -> Result<()> {
    let rows = [
        (200, "GET", "upgrade-insecure-requests: 1"),
        (200, "GET", "referer: OWN/page"),
        (200, "POST", "origin: OWN"),
        (403, "GET", ""),
        (403, "GET", "accept: text/html"),
        (403, "GET", "referer: HOSTILE/"),
        (
            403,
            "GET",
            "upgrade-insecure-requests: 1 | referer: HOSTILE/",
        ),
        (403, "POST", "upgrade-insecure-requests: 1 | origin: null"),
    ];
    judge(&Fixture::start().await?, "http", &rows).await
}

#[tokio::test]
async fn a_page_calls_the_further_ports_of_its_link() -> Result<()> {
    let ingress = Fixture::with_settings(behind_tls()).await?;
    let api = ingress.sandbox.serve_http(8080, echo).await?;
    let own = headers("OWN", "https");
    let call = |method, row: &str| {
        ingress.fetch(with(
            ingress.anonymous(8080, "/").method(method),
            &headers(row, "https"),
        ))
    };
    let asks = "access-control-request-method: PUT | access-control-request-headers: x-a";
    let granted = call("OPTIONS", &format!("origin: OWN | {asks}")).await?;
    assert_eq!(granted.status(), 204);
    assert_eq!(all(&granted, "access-control-allow-origin"), [&own]);
    assert_eq!(all(&granted, "access-control-allow-headers"), ["x-a"]);
    let denied = call("OPTIONS", &format!("origin: HOSTILE | {asks}")).await?;
    assert!(all(&denied, "access-control-allow-origin").is_empty());
    assert_eq!(call("GET", "origin: OWN").await?.status(), 403);

    let alone = ingress
        .sign_in(
            8080,
            &Link {
                port: 8080,
                ..link("/")
            },
        )
        .await?;
    assert_eq!(
        call("GET", &format!("origin: OWN | cookie: {alone}"))
            .await?
            .status(),
        403
    );
    assert_eq!(ingress.sandbox.state().leases_asked, 0);

    let shared = ingress
        .sign_in(
            8080,
            &Link {
                also: vec![8080],
                ..link("/")
            },
        )
        .await?;
    let answer = call("PUT", &format!("origin: OWN | cookie: {alone}; {shared}")).await?;
    assert_eq!(all(&answer, "access-control-allow-origin"), [&own]);
    assert_eq!(all(&answer, "access-control-allow-credentials"), ["true"]);
    let hostile = call("PUT", &format!("origin: HOSTILE | cookie: {shared}")).await?;
    assert_eq!((hostile.status().as_u16(), api.requests().len()), (403, 1));
    Ok(())
}

#[tokio::test]
async fn an_image_without_a_referrer_needs_a_ticket_for_its_own_address() -> Result<()> {
    let ingress = Fixture::with_settings(behind_tls()).await?;
    let api = ingress.sandbox.serve_http(8080, echo).await?;
    let both = Link {
        also: vec![8080],
        ..link("/")
    };
    let cookie = ingress.sign_in(8080, &both).await?;
    let image = "sec-fetch-site: same-site | sec-fetch-mode: no-cors | sec-fetch-dest: image";
    let load = |port, path: &str| {
        ingress.fetch(with(ingress.anonymous(port, path), image).header("cookie", &cookie))
    };
    let next = |response: &Response<String>, origin| {
        let path = all(response, "location")[0].strip_prefix(&headers(origin, "https"));
        path.unwrap().to_owned()
    };

    let detour = load(PORT, &next(&load(8080, "/a.png?b").await?, "OWN")).await?;
    assert_eq!(
        all(&detour, "cross-origin-resource-policy"),
        ["same-origin"]
    );
    let ticketed = next(&detour, "SIBLING");
    assert_eq!(
        load(8080, &ticketed.replace("a.png", "c.png"))
            .await?
            .status(),
        302
    );
    assert_eq!(
        load(PORT, "/.postern/detour?to=https://other.test/")
            .await?
            .status(),
        403
    );
    assert_eq!(ingress.sandbox.state().leases_asked, 0);
    assert_eq!(load(8080, &ticketed).await?.status(), 200);
    assert_eq!(api.requests()[0].uri, "/a.png?b");
    Ok(())
}

#[tokio::test]
async fn a_guests_cookies_stay_on_its_host_and_off_the_gateways() -> Result<()> {
    let ingress = Fixture::start().await?;
    ingress.sandbox.state().public = true;
    let toss = |_| {
        let response = [
            "a=1; Domain=sandboxes.test; Path=/",
            "b=domain=2;\tdOMAIN =.sandboxes.test;Domain=x; HttpOnly",
            "postern-link-3000=3",
            "__Host-postern-link-3000=4; Secure",
            "= postern-link-3000=5",
        ]
        .into_iter()
        .fold(Response::builder(), |response, cookie| {
            response.header("set-cookie", cookie)
        });
        let response = response.header("clear-site-data", "\"cookies\", \"cache\"");
        response.body(body::full("")).unwrap()
    };
    ingress.sandbox.serve_http(PORT, toss).await?;
    let response = ingress.fetch(ingress.anonymous(PORT, "/")).await?;
    assert_eq!(
        all(&response, "set-cookie"),
        ["a=1; Path=/", "b=domain=2; HttpOnly"]
    );
    assert_eq!(all(&response, "clear-site-data"), ["\"cache\""]);
    assert!(all(&response, "content-security-policy").is_empty());
    Ok(())
}

#[tokio::test]
async fn a_previews_page_reaches_neither_the_api_nor_ports_behind_its_host() -> Result<()> {
    let ingress = Fixture::start().await?;
    ingress.sandbox.state().public = true;
    for request in [
        http::Request::post("/sandboxes").header("host", DOMAIN),
        ingress.by_headers(PORT, "/"),
        ingress.by_headers(AGENT_PORT, "/envs"),
    ] {
        let request = with(request, &headers("origin: HOSTILE", "http"));
        assert_eq!(ingress.fetch(request).await?.status(), 403);
    }
    assert!(ingress.api.requests().is_empty());
    assert_eq!(ingress.sandbox.state().leases_asked, 0);
    Ok(())
}
