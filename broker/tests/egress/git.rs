//! Git rules between real git and `git http-backend`.

use anyhow::Result;
use postern_harness::GitServer;
use postern_netpolicy::Verdict;

use crate::fixture::Fixture;

/// `agent:` and the fixture's key.
const AUTHORIZATION: &str = "Basic YWdlbnQ6ay03ZjNhOWM=";
const URL: &str = "https://api.example.test/acme/app.git";
const GIT: &str = "export GIT_SSL_CAINFO=$SSL_CERT_FILE GIT_TERMINAL_PROMPT=0 GIT_CONFIG_GLOBAL=/dev/null \
    GIT_AUTHOR_NAME=t GIT_AUTHOR_EMAIL=t GIT_COMMITTER_NAME=t GIT_COMMITTER_EMAIL=t;";

fn policy(git: &str) -> String {
    format!(
        "allow: [{{name: app, host: api.example.test, credential: git, git: {{repos: acme/app, {git}}}}}]\n\
         credentials: {{git: {{secret: token, as: basic, username: agent}}}}"
    )
}

/// With a clone in `app` that is one commit ahead.
fn cloned(git: &str) -> Result<(Fixture, GitServer)> {
    let fixture = Fixture::start(&policy(git))?;
    let server = fixture
        .world
        .git_server("api.example.test", Some(AUTHORIZATION))?;
    fixture.run(&format!(
        "{GIT} git clone -q {URL} && cd app && git commit -q --allow-empty -m next"
    ))?;
    Ok((fixture, server))
}

fn in_clone(script: &str) -> String {
    format!("{GIT} cd app && {script}")
}

fn pushes_seen(server: &GitServer) -> usize {
    let requests = server.origin.requests();
    requests
        .iter()
        .filter(|request| request.uri.path().ends_with("receive-pack"))
        .count()
}

#[test]
fn a_push_that_only_offers_options_passes() -> Result<()> {
    let (fixture, server) = cloned("push: 'agent/**'")?;
    // As go-git sends it: the capability, and then an empty list.
    let script = r#"line="$(printf %040d 0) $(git rev-parse HEAD) refs/heads/agent/go"
        caps=' report-status push-options'
        { printf '%04x%s\000%s00000000' $((${#line} + ${#caps} + 5)) "$line" "$caps"
          echo HEAD | git pack-objects -q --revs --stdout; } >../push"#;
    fixture.run(&in_clone(&format!("true; {script}")))?;
    let kind = "-H content-type:application/x-git-receive-pack-request";
    let (_, report) = fixture.curl(&format!(
        "{kind} --data-binary @push {URL}/git-receive-pack"
    ))?;
    assert!(!report.contains("Postern"), "{report}");
    assert_eq!(pushes_seen(&server), 1);
    Ok(())
}

#[test]
fn an_ssh_remote_is_fetched_over_https() -> Result<()> {
    let (fixture, _server) = cloned("")?;
    let rules = postern_netpolicy::Policy::parse("policy", policy("").as_bytes())?;
    let mut env = std::collections::BTreeMap::new();
    postern_netpolicy::Rules::from(rules).add_variables(&mut env, chrono::Utc::now());
    let env = String::from_iter(env.iter().map(|(name, value)| format!("{name}='{value}' ")));
    for remote in [
        "git@api.example.test:acme/app.git",
        "ssh://git@api.example.test/acme/app.git",
    ] {
        assert!(
            fixture
                .run(&format!("{GIT} {env} git ls-remote {remote}"))?
                .contains("main")
        );
    }
    Ok(())
}

#[test]
fn a_push_reaches_only_the_branches_of_its_rule() -> Result<()> {
    let (fixture, server) = cloned("push: 'agent/**'")?;
    fixture.run(&in_clone("git push origin HEAD:agent/one HEAD:agent/two/x"))?;
    for branch in ["agent/one", "agent/two/x"] {
        let record = fixture.record(&format!("PUSH {URL} {branch}"), "")?;
        assert_eq!(
            (record.verdict, record.credential.as_deref()),
            (Verdict::Allow, Some("git"))
        );
    }
    for (arguments, why) in [
        (
            "origin HEAD:main",
            "Postern: the rule `app` allows pushing only to agent/**",
        ),
        (
            "origin HEAD:agent/three HEAD:main",
            "the whole push is refused because of refs/heads/main",
        ),
        ("origin HEAD:refs/tags/agent/x", "allows pushing only to"),
        ("origin :agent/one", "does not allow deleting"),
        ("-o merge origin HEAD:agent/three", "push options"),
        (
            "https://api.example.test/acme/other.git HEAD:agent/x",
            "only certain requests",
        ),
    ] {
        for version in ["HTTP/1.1", "HTTP/2"] {
            let said = fixture.fails(&in_clone(&format!(
                "git -c http.version={version} push {arguments}"
            )))?;
            assert!(said.contains(why), "{arguments}: {said}");
        }
    }
    assert_eq!(pushes_seen(&server), 1);
    assert_eq!(server.refs()?, ["agent/one", "agent/two/x", "main"]);
    let denied = fixture.record(&format!("PUSH {URL} main"), "only to")?;
    assert!(denied.suggestion.unwrap().contains("push: [main]"));

    fixture.apply(&policy("push: 'agent/**', delete: true"))?;
    fixture.run(&in_clone("git push origin :agent/one"))?;
    assert_eq!(server.refs()?, ["agent/two/x", "main"]);
    Ok(())
}

#[test]
fn a_large_push_from_a_shallow_clone_passes_or_is_told_why_not() -> Result<()> {
    let (fixture, server) = cloned("push: []")?;
    fixture.run(&format!(
        "{GIT} rm -rf app && git clone -q --depth 1 https://agent:placeholder@api.example.test/acme/app.git \
         && cd app && head -c 5000000 /dev/urandom >blob && git add blob && git commit -q -m large"
    ))?;
    for version in ["HTTP/1.1", "HTTP/2"] {
        let said = fixture.fails(&in_clone(&format!(
            "git -c http.version={version} push origin HEAD:big"
        )))?;
        assert!(
            said.contains("[remote rejected]") && said.contains("allows fetching only"),
            "{said}"
        );
    }
    assert_eq!(pushes_seen(&server), 0);
    fixture.apply(&policy("push: big"))?;
    fixture.run(&in_clone("git push origin HEAD:big"))?;
    assert_eq!(server.git("cat-file -s big:blob")?, "5000000\n");
    Ok(())
}

#[test]
fn a_push_made_by_hand_is_read_as_the_server_would_or_not_sent() -> Result<()> {
    let (fixture, server) = cloned("push: 'agent/**'")?;
    let command = |name: &str| {
        let line = format!("{} {} refs/heads/{name}", "a".repeat(40), "b".repeat(40));
        format!("{:04x}{line}", line.len() + 4)
    };
    let post = |body: &str, arguments: &str| {
        std::fs::write(fixture.world.dir().join("body"), body)?;
        fixture.run("gzip -kf body")?;
        fixture.status(&format!(
            "-H content-type:application/x-git-receive-pack-request {arguments}"
        ))
    };
    let plain = format!("--data-binary @body {URL}/git-receive-pack");
    let zipped = format!("-H content-encoding:gzip --data-binary @body.gz {URL}/git-receive-pack");
    let (allowed, main) = (command("agent/x") + "0000", command("main") + "0000");
    for (body, arguments) in [
        (&(command("agent/x") + &main), &plain),
        (&main, &zipped),
        (&(command("agent/../main") + "0000"), &plain),
        (&command("agent/x"), &plain),
        (&allowed, &zipped.replace("gzip", "br")),
        (&main, &plain.replace("pack", "pac%6b")),
    ] {
        assert_eq!(post(body, arguments)?, 403, "{body} {arguments}");
    }
    assert_eq!(post(&format!("0000{main}"), &plain)?, 200);
    assert!(
        server
            .origin
            .requests()
            .iter()
            .all(|request| !request.uri.path().contains("receive"))
    );
    assert_eq!(post(&allowed, &zipped)?, 200);
    assert_eq!(pushes_seen(&server), 1);
    Ok(())
}
