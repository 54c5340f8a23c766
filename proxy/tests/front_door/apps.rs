//! Servers that expect to be on a laptop, and what they are told about their clients.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use postern_harness::TestCa;
use postern_proxy::{PublicUrl, Settings};
use tokio::io::AsyncWriteExt;
use tokio_rustls::TlsAcceptor;

use crate::direct::awake;
use crate::links::{OWN, behind_tls};
use crate::support::{Fixture, PORT, Seen, all, converse, echo, read_head, with};

/// Answers 403 where `refuses` the lower-case head, and otherwise redirects to its own name.
async fn picky_server(
    ingress: &Fixture,
    refuses: fn(&str) -> bool,
) -> Result<Arc<Mutex<Vec<String>>>> {
    let heads = Arc::<Mutex<Vec<String>>>::default();
    let seen = heads.clone();
    let answer = move |mut stream| {
        let seen = seen.clone();
        async move {
            let head = read_head(&mut stream).await?;
            let status = if refuses(&head) { 403 } else { 302 };
            seen.lock().unwrap().push(head);
            let rest = "Location: http://localhost:3000/next\r\nContent-Length: 0\r\n\
                        Access-Control-Allow-Origin: http://localhost:3000\r\nConnection: close";
            let answer = format!("HTTP/1.1 {status} \r\n{rest}\r\n\r\n");
            Ok(stream.write_all(answer.as_bytes()).await?)
        }
    };
    ingress.sandbox.serve_tcp(PORT, answer).await?;
    Ok(heads)
}

#[tokio::test]
async fn a_server_that_answers_only_to_localhost_is_addressed_so() -> Result<()> {
    let ingress = Fixture::start().await?;
    let heads = picky_server(&ingress, |head| !head.contains("\nhost: localhost:3000\r")).await?;
    let first = ingress.fetch(ingress.request("/")).await?;
    assert_eq!(first.status(), 302);
    assert_eq!(all(&first, "location"), [format!("{OWN}/next")]);

    ingress.sandbox.freeze();
    for (origin, seen) in [
        (OWN, "http://localhost:3000"),
        ("http://other.test", "http://other.test"),
    ] {
        heads.lock().unwrap().clear();
        ingress
            .fetch(ingress.request("/").method("POST").header("origin", origin))
            .await?;
        let [head] = &heads.lock().unwrap().clone()[..] else {
            panic!("not exactly one request");
        };
        assert!(head.contains(&format!("origin: {seen}\r")), "{head}");
        assert!(
            head.contains("x-forwarded-host: 3000-first.sandboxes.test\r"),
            "{head}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_post_that_was_refused_for_its_host_is_not_repeated_but_the_next_passes() -> Result<()> {
    let ingress = awake().await?;
    let heads = picky_server(&ingress, |head| !head.contains("\nhost: localhost:3000\r")).await?;
    for status in [403, 302] {
        let answer = ingress.fetch(ingress.request("/").method("POST")).await?;
        assert_eq!(answer.status(), status);
    }
    let heads = heads.lock().unwrap();
    assert_eq!(heads.iter().filter(|it| it.starts_with("post")).count(), 2);
    Ok(())
}

#[tokio::test]
async fn a_form_that_was_refused_for_its_origin_is_left_for_the_browser_to_repeat() -> Result<()> {
    let ingress = Fixture::with_settings(behind_tls()).await?;
    let refuses =
        |head: &str| !head.contains(&format!("\norigin: {OWN}\r")) && !head.starts_with("head");
    let heads = picky_server(&ingress, refuses).await?;
    let post = |origin: &str| {
        ingress.fetch(
            ingress
                .request("/login?a")
                .method("POST")
                .header("origin", origin),
        )
    };
    let own = OWN.replace("http:", "https:");
    let first = post(&own).await?;
    assert_eq!(first.status(), 307);
    assert_eq!(all(&first, "location"), [format!("{own}/login?a")]);
    assert_eq!(post(&own).await?.status(), 302);
    assert_eq!(post("https://other.test").await?.status(), 403);
    let heads = heads.lock().unwrap();
    assert_eq!(heads.iter().filter(|it| it.starts_with("post")).count(), 3);
    Ok(())
}

#[tokio::test]
async fn a_form_that_was_refused_for_another_reason_is_not_repeated() -> Result<()> {
    let ingress = Fixture::with_settings(behind_tls()).await?;
    picky_server(&ingress, |head| !head.starts_with("head")).await?;
    let post = ingress.request("/pay").method("POST");
    let post = post.header("origin", OWN.replace("http:", "https:"));
    assert_eq!(ingress.fetch(post).await?.status(), 403);
    Ok(())
}

#[tokio::test]
async fn a_post_that_may_have_been_carried_out_is_neither_repeated_nor_probed() -> Result<()> {
    for (status, body) in [(200, r#"{"status":"queued"}"#), (409, ""), (500, "")] {
        let ingress = Fixture::start().await?;
        let calls = Arc::<Mutex<usize>>::default();
        let counted = calls.clone();
        let answer = move |mut stream| {
            let calls = counted.clone();
            async move {
                let head = read_head(&mut stream).await?;
                let is_call = head.contains(" /pay ");
                *calls.lock().unwrap() += usize::from(is_call);
                let (status, body) = match head.contains("\nhost: localhost") {
                    _ if is_call => (status, body),
                    true => (200, ""),
                    false => (403, ""),
                };
                let length = body.len();
                let answer =
                    format!("HTTP/1.1 {status} \r\nContent-Length: {length}\r\n\r\n{body}");
                Ok(stream.write_all(answer.as_bytes()).await?)
            }
        };
        ingress.sandbox.serve_tcp(PORT, answer).await?;
        let post = ingress.request("/pay").method("POST").header("origin", OWN);
        assert_eq!(ingress.fetch(post).await?.status(), status);
        assert_eq!(*calls.lock().unwrap(), 1);
    }
    Ok(())
}

#[tokio::test]
async fn a_host_may_be_refused_with_any_error_but_a_demand_to_sign_in() -> Result<()> {
    for (refusal, expected) in [
        ("404 \r\nContent-Length: 0\r\n\r\n", "welcome"),
        ("500 \r\nContent-Length: 0\r\n\r\n", "welcome"),
        (
            "200 \r\nContent-Length: 19\r\n\r\nInvalid Host header",
            "welcome",
        ),
        ("401 \r\nContent-Length: 7\r\n\r\nsign in", "sign in"),
    ] {
        let ingress = Fixture::start().await?;
        let answer = move |mut stream| async move {
            let is_local = read_head(&mut stream)
                .await?
                .contains("\nhost: localhost:3000\r");
            let rest = if is_local {
                "200 \r\nContent-Length: 7\r\n\r\nwelcome"
            } else {
                refusal
            };
            Ok(stream
                .write_all(format!("HTTP/1.1 {rest}").as_bytes())
                .await?)
        };
        ingress.sandbox.serve_tcp(PORT, answer).await?;
        let visit = with(
            ingress.request("/"),
            "sec-fetch-mode: navigate | accept: text/html",
        );
        assert_eq!(ingress.fetch(visit).await?.body(), expected, "{refusal}");
    }
    Ok(())
}

#[tokio::test]
async fn a_server_that_checks_only_origin_takes_its_own_pages_and_no_others() -> Result<()> {
    let ingress = Fixture::start().await?;
    let refuses = |head: &str| head.contains("\norigin:") && !head.contains("//localhost:3000\r");
    let heads = picky_server(&ingress, refuses).await?;
    let from = |origin| ingress.fetch(ingress.request("/chunk.js").header("origin", origin));
    let own = from(OWN).await?;
    assert_eq!(own.status(), 302);
    assert_eq!(all(&own, "access-control-allow-origin"), [OWN]);
    let last = heads.lock().unwrap().pop().unwrap();
    assert!(last.contains("\nhost: 3000-first."), "{last}");
    assert_eq!(from("http://other.test").await?.status(), 403);
    Ok(())
}

#[tokio::test]
async fn caches_are_told_what_is_private_and_own_pages_can_read_errors() -> Result<()> {
    let ingress = Fixture::start().await?;
    for (origin, granted) in [(OWN, vec![OWN]), ("http://3000-b.sandboxes.test", vec![])] {
        let closed = ingress.fetch(ingress.request("/").header("origin", origin));
        assert_eq!(all(&closed.await?, "access-control-allow-origin"), granted);
    }
    ingress.sandbox.serve_http(PORT, echo).await?;
    let served = ingress.fetch(ingress.request("/")).await?;
    assert_eq!(all(&served, "cache-control"), ["private"]);
    Ok(())
}

#[tokio::test]
async fn an_https_public_url_holds_whatever_the_nearest_proxy_spoke() -> Result<()> {
    let ingress = Fixture::with_settings(Settings {
        trusted_proxies: vec!["127.0.0.1/32".parse()?],
        public_url: Some(PublicUrl {
            is_https: true,
            port: None,
        }),
        ..Settings::default()
    })
    .await?;
    let app = ingress.sandbox.serve_http(PORT, echo).await?;
    ingress
        .fetch(ingress.request("/").header("x-forwarded-proto", "http"))
        .await?;
    assert_eq!(app.requests()[0].headers["x-forwarded-proto"], "https");
    Ok(())
}

#[tokio::test]
async fn a_path_that_is_only_for_localhost_stays_closed() -> Result<()> {
    let ingress = Fixture::start().await?;
    let guards_admin = |head: &str| head.contains(" /admin") && !head.contains("\nhost: localhost");
    let heads = picky_server(&ingress, guards_admin).await?;
    for _ in 0..3 {
        assert_eq!(
            ingress.fetch(ingress.request("/admin")).await?.status(),
            403
        );
    }
    assert_eq!(heads.lock().unwrap().len(), 4, "one probe is enough");
    Ok(())
}

#[tokio::test]
async fn loopback_servers_are_pooled_unless_they_are_hidden() -> Result<()> {
    let ingress = Fixture::start().await?;
    let app = ingress.sandbox.serve_http(PORT, echo).await?;
    let ports = std::mem::take(&mut ingress.sandbox.state().ports);
    ingress.sandbox.state().inner_ports = ports;
    for _ in 0..20 {
        assert_eq!(ingress.fetch(ingress.request("/")).await?.status(), 200);
    }
    assert!(app.connections() < 20, "no connection was reused");
    ingress.sandbox.state().ingress.hides_loopback = true;
    assert!(
        ingress
            .fetch(ingress.request("/"))
            .await?
            .body()
            .contains("port is not open")
    );
    Ok(())
}

#[tokio::test]
async fn a_port_may_speak_tls_and_have_its_host_masked() -> Result<()> {
    let ingress = Fixture::start().await?;
    ingress.sandbox.state().ingress.https_ports = vec![PORT];
    ingress.sandbox.state().ingress.mask_host = Some("app.internal:${PORT}".into());
    let acceptor = TlsAcceptor::from(Arc::new(
        TestCa::new()?.leaf(&["any.test"])?.server_config()?,
    ));
    let app = Arc::<Seen>::default();
    let seen = app.clone();
    let serve = move |stream| {
        let (handshake, seen) = (acceptor.accept(stream), seen.clone());
        async move { converse(handshake.await?, seen, echo).await }
    };
    ingress.sandbox.serve_tcp(PORT, serve).await?;
    for content in ["short".into(), "a".repeat(1 << 20)] {
        let request = with(
            ingress.request("/").method("POST"),
            "authorization: Bearer own",
        );
        assert!(ingress.submit(request, &content).await?.body() == &content);
    }
    let headers = &app.requests()[0].headers;
    assert_eq!(headers["host"], "app.internal:3000");
    assert_eq!(headers["x-forwarded-host"], &OWN[7..]);
    assert_eq!(headers["authorization"], "Bearer own");
    Ok(())
}

#[tokio::test]
async fn forwarding_headers_are_believed_only_from_trusted_proxies() -> Result<()> {
    let claims = "x-forwarded-for: 192.0.2.66, 192.0.2.7 | x-forwarded-for: 198.51.100.9:4000 | \
                  x-forwarded-proto: https | x-forwarded-host: public.test | x-real-ip: 192.0.2.66";
    for (own, expected) in [
        (
            "127.0.0.1/32",
            ["192.0.2.7, 198.51.100.9, 127.0.0.1", "https", "public.test"],
        ),
        ("127.0.0.2/32", ["127.0.0.1", "http", &OWN[7..]]),
    ] {
        let trusted_proxies = vec![own.parse()?, "198.51.100.0/24".parse()?];
        let ingress = Fixture::with_settings(Settings {
            trusted_proxies,
            ..Settings::default()
        })
        .await?;
        let app = ingress.sandbox.serve_http(PORT, echo).await?;
        ingress.fetch(with(ingress.request("/"), claims)).await?;
        let headers = &app.requests()[0].headers;
        let seen = ["for", "proto", "host"].map(|name| &headers[format!("x-forwarded-{name}")]);
        assert_eq!(seen, expected);
        assert!(!headers.contains_key("x-real-ip"));
    }
    Ok(())
}
