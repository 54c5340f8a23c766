//! Tokens: who gets in, and that no guest sees them.

use anyhow::Result;
use postern_proxy::{AGENT_PORT, INTERPRETER_PORT, WakeError};

use crate::support::{Fixture, PORT, echo, json};

#[tokio::test]
async fn either_token_header_opens_a_private_port() -> Result<()> {
    let ingress = Fixture::start().await?;
    ingress.sandbox.serve_http(PORT, echo).await?;
    for name in ["Postern-Traffic-Token", "E2B-Traffic-Access-Token"] {
        for request in [ingress.anonymous(PORT, "/"), ingress.by_headers(PORT, "/")] {
            let request = request.header(name, ingress.sandbox.traffic_token());
            assert_eq!(ingress.fetch(request).await?.status(), 200);
        }
    }
    Ok(())
}

#[tokio::test]
async fn requests_without_the_token_never_ask_for_a_lease() -> Result<()> {
    let ingress = Fixture::start().await?;
    let others = ingress.fleet.add("second").traffic_token();
    let wrong = [
        "",
        "traffic-secret",
        &others,
        &ingress.sandbox.access_token(),
    ];
    for path in ["/", "/robots.txt", "/health", "/favicon.ico", "/files"].repeat(10) {
        assert_eq!(
            ingress.fetch(ingress.anonymous(PORT, path)).await?.status(),
            403
        );
    }
    for token in wrong {
        let request = ingress.anonymous(PORT, "/");
        let request = request.header("postern-traffic-token", token);
        let refusal = json(&ingress.fetch(request).await?)?;
        assert_eq!(refusal["code"], 403);
        assert_eq!(refusal["sandboxId"], "first");
    }
    assert_eq!(ingress.sandbox.state().leases_asked, 0);
    Ok(())
}

#[tokio::test]
async fn a_public_sandbox_opens_its_ports_but_not_its_agent() -> Result<()> {
    let ingress = Fixture::start().await?;
    ingress.sandbox.state().public = true;
    for (port, path, code) in [
        (AGENT_PORT, "/files", serde_json::json!(401)),
        (
            AGENT_PORT,
            "/process.Process/Start",
            "unauthenticated".into(),
        ),
        (INTERPRETER_PORT, "/execute", 401.into()),
        (INTERPRETER_PORT, "/contexts/../execute", 401.into()),
        (INTERPRETER_PORT, "/contexts/%2e%2e/execute", 401.into()),
    ] {
        let request = ingress.by_headers(port, path);
        let request = request.header("x-access-token", ingress.sandbox.traffic_token());
        for request in [request, ingress.anonymous(port, path)] {
            let response = ingress.fetch(request).await?;
            assert_eq!(response.status(), 401, "{path}");
            assert_eq!(json(&response)?["code"], code, "{path}");
        }
    }
    assert_eq!(ingress.sandbox.state().leases_asked, 0);

    ingress.sandbox.serve_http(PORT, echo).await?;
    assert_eq!(
        ingress.fetch(ingress.anonymous(PORT, "/")).await?.status(),
        200
    );
    Ok(())
}

#[tokio::test]
async fn interpreter_contexts_follow_the_traffic_token() -> Result<()> {
    let ingress = Fixture::start().await?;
    ingress.sandbox.serve_http(INTERPRETER_PORT, echo).await?;
    for path in ["/contexts", "/contexts/3f-a1/restart"] {
        let request = || ingress.by_headers(INTERPRETER_PORT, path);
        assert_eq!(ingress.fetch(request()).await?.status(), 403);
        let request = request().header("e2b-traffic-access-token", ingress.sandbox.traffic_token());
        assert_eq!(ingress.fetch(request).await?.status(), 200);
    }
    Ok(())
}

#[tokio::test]
async fn no_spelling_of_a_path_opens_a_public_sandboxs_interpreter_or_agent() -> Result<()> {
    let ingress = Fixture::start().await?;
    ingress.sandbox.state().public = true;
    ingress.sandbox.serve_http(INTERPRETER_PORT, echo).await?;
    let paths = "/contexts /contexts?x=1 /contexts/a /contexts/a/restart /contexts/ //contexts \
                 /./contexts /x/../contexts /%63ontexts /contexts;x /Contexts /contexts%2fa \
                 /execute /health?x /health/ / /.postern/open /jobs /init /ports /tunnel/49999";
    for path in paths.split(' ') {
        for port in [INTERPRETER_PORT, AGENT_PORT] {
            // The gateway answers that itself.
            if (port, path) == (AGENT_PORT, "/health?x") {
                continue;
            }
            for method in ["GET", "HEAD", "POST", "DELETE", "OPTIONS"] {
                for request in [
                    ingress.anonymous(port, path),
                    ingress.by_headers(port, path),
                ] {
                    let status = ingress
                        .fetch(request.method(method))
                        .await?
                        .status()
                        .as_u16();
                    assert!(
                        matches!(status, 401 | 403),
                        "{method} {port} {path}: {status}"
                    );
                }
            }
        }
    }
    assert_eq!(ingress.sandbox.state().leases_asked, 0);

    for (header, token) in [
        ("e2b-traffic-access-token", ingress.sandbox.traffic_token()),
        ("x-access-token", ingress.sandbox.access_token()),
    ] {
        let request = ingress.by_headers(INTERPRETER_PORT, "/contexts");
        assert_eq!(
            ingress.fetch(request.header(header, token)).await?.status(),
            200
        );
    }
    Ok(())
}

#[tokio::test]
async fn the_access_token_opens_the_agent_except_for_init() -> Result<()> {
    let ingress = Fixture::start().await?;
    let agent = ingress.sandbox.serve_http(AGENT_PORT, echo).await?;
    let call = |path| {
        let request = ingress.by_headers(AGENT_PORT, path).method("POST");
        ingress.fetch(request.header("x-access-token", ingress.sandbox.access_token()))
    };
    for path in [
        "/init",
        "/clock",
        "/init?files",
        "//init",
        "/%69nit",
        "/files/../init",
        "/process.Process/../init",
    ] {
        assert_eq!(call(path).await?.status(), 404, "{path}");
    }
    assert_eq!(ingress.sandbox.state().leases_asked, 0);

    for path in ["/files?path=a", "/process.Process/Start"] {
        assert_eq!(call(path).await?.status(), 200, "{path}");
    }
    assert_eq!(agent.requests().len(), 2);
    assert!(!format!("{:?}", agent.requests()).contains("secret"));
    Ok(())
}

#[tokio::test]
async fn the_gateway_answers_the_agents_health_check_without_waking() -> Result<()> {
    let ingress = Fixture::start().await?;
    let check = || ingress.fetch(ingress.by_headers(AGENT_PORT, "/health"));
    assert_eq!(check().await?.status(), 204);

    ingress.sandbox.state().refusal = Some(WakeError::NotFound);
    let paused = check().await?;
    ingress.fleet.kill(&ingress.sandbox);
    for response in [paused, check().await?] {
        assert_eq!(response.status(), 502);
        assert!(response.body().contains("was not found"));
    }
    assert_eq!(ingress.sandbox.state().leases_asked, 0);
    Ok(())
}

#[tokio::test]
async fn the_guest_sees_its_own_credentials_but_none_of_the_gateways() -> Result<()> {
    let ingress = Fixture::start().await?;
    let app = ingress.sandbox.serve_http(PORT, echo).await?;
    let (traffic, access) = (
        ingress.sandbox.traffic_token(),
        ingress.sandbox.access_token(),
    );
    let misplaced = ingress
        .request("/")
        .header("e2b-traffic-access-token", "a-stale-secret")
        .header("x-access-token", &access)
        .header("authorization", format!("Bearer {traffic}"));
    let on_api_host = ingress
        .by_headers(PORT, "/")
        .header("postern-traffic-token", &traffic)
        .header("x-api-key", "e2b_secret")
        .header("cookie", "dashboard=secret");
    let own = ingress
        .request("/")
        .header("x-access-token", "the-apps")
        .header("cookie", "session=1");
    for request in [misplaced, on_api_host, own] {
        assert_eq!(ingress.fetch(request).await?.status(), 200);
    }

    let requests = app.requests();
    assert!(!format!("{requests:?}").contains("secret"), "{requests:?}");
    assert_eq!(requests[2].headers["x-access-token"], "the-apps");
    assert_eq!(requests[2].headers["cookie"], "session=1");
    Ok(())
}
