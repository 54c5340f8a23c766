//! Tokens that are lent to an API key, and end with it.

use anyhow::Result;
use http_body_util::BodyExt;
use postern_harness::{body, within_deadline};
use postern_proxy::{AGENT_PORT, Token};

use crate::links::link;
use crate::signed_files::url;
use crate::support::{DOMAIN, Door, PORT, all, echo};

#[tokio::test]
async fn all_that_a_lent_token_opened_ends_with_the_loan() -> Result<()> {
    let door = Door::start().await?;
    let app = door.sandbox.serve_http(PORT, echo).await?;
    door.sandbox.serve_http(AGENT_PORT, echo).await?;
    door.sandbox.state().borrowers = vec!["other", "key"];
    let traffic = Token::new(door.sandbox.traffic_token()).lend("key");
    let access = Token::new(door.sandbox.access_token()).lend("key");
    let lent_link = link("/").sign("first", &traffic)?;
    let opened = door.fetch(door.anonymous(PORT, &lent_link)).await?;
    let cookie = all(&opened, "set-cookie")[0].split(';').next().unwrap();
    let signed = url("path=a", &format!("a:write::{}", access.expose()));
    let requests = || {
        [
            door.anonymous(PORT, "/")
                .header("postern-traffic-token", traffic.expose()),
            door.anonymous(PORT, "/").header("cookie", cookie),
            door.by_headers(AGENT_PORT, "/files")
                .header("x-access-token", access.expose()),
            http::Request::get(&signed).header("host", DOMAIN),
        ]
        .map(|request| request.method("POST"))
    };
    let mut streams = Vec::new();
    for request in requests() {
        let (sender, content) = body::channel();
        sender.send("part").await?;
        let answer = door.open(request, content).await?;
        assert_eq!(answer.status(), 200);
        streams.push((sender, answer));
    }
    assert!(!format!("{:?}", app.requests()).contains(traffic.expose()));

    door.sandbox.state().borrowers.pop();
    for (_sender, answer) in streams {
        assert!(within_deadline("the cut", answer.collect()).await?.is_err());
    }
    for request in requests()
        .into_iter()
        .chain([door.anonymous(PORT, &lent_link)])
    {
        assert!(matches!(
            door.fetch(request).await?.status().as_u16(),
            401 | 403
        ));
    }
    assert_eq!(door.fetch(door.request("/")).await?.status(), 200);
    Ok(())
}
