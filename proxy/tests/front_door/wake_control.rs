//! What may wake a sandbox, how often, and what those who wait are told.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use postern_harness::wait_until;
use postern_proxy::{AGENT_PORT, INTERPRETER_PORT, Settings, WakeError, WakeRules};

use crate::support::{Door, PORT, all, echo, json, with};

const NAVIGATION: &str = "accept: text/html | sec-fetch-mode: navigate";

async fn door_with(waking: WakeRules) -> Result<Door> {
    let door = Door::with_settings(Settings {
        waking,
        ..Settings::default()
    })
    .await?;
    door.sandbox.serve_http(PORT, echo).await?;
    Ok(door)
}

fn impatient() -> WakeRules {
    WakeRules {
        page_after: Some(Duration::from_millis(50)),
        ..WakeRules::default()
    }
}

#[tokio::test]
async fn a_full_queue_turns_away_only_its_own_sandboxs_requests() -> Result<()> {
    let door = door_with(WakeRules {
        queue: 5,
        ..WakeRules::default()
    })
    .await?;
    let second = door.fleet.add("second");
    second.state().public = true;
    second.serve_http(PORT, echo).await?;
    let waking = door.sandbox.transition.write().await;
    let queued = try_join_all((0..5).map(|_| door.fetch(door.request("/"))));
    let overflow = async {
        wait_until("all wait", || door.sandbox.state().leases_asked == 5).await?;
        let refused = door.fetch(door.request("/")).await?;
        assert_eq!(
            (refused.status().as_u16(), all(&refused, "retry-after")),
            (503, vec!["1"])
        );
        let other = http::Request::get("/").header("host", "3000-second.sandboxes.test");
        assert_eq!(door.fetch(other).await?.status(), 200);
        drop(waking);
        Ok(())
    };
    let (answers, ()) = tokio::try_join!(queued, overflow)?;
    assert!(answers.iter().all(|answer| answer.status() == 200));
    door.sandbox.freeze();
    assert_eq!(door.fetch(door.request("/")).await?.status(), 200);
    Ok(())
}

#[tokio::test]
async fn only_a_browsers_page_load_gets_the_waiting_page_and_the_wake_goes_on() -> Result<()> {
    let door = door_with(impatient()).await?;
    let waking = door.sandbox.transition.write().await;
    let patient = try_join_all([
        door.fetch(door.request("/")),
        door.fetch(with(door.request("/").method("POST"), NAVIGATION)),
        door.fetch(with(
            door.request("/"),
            "accept: text/html | sec-fetch-mode: cors",
        )),
    ]);
    let browse = async {
        wait_until("all wait", || door.sandbox.state().leases_asked == 3).await?;
        let page = door.fetch(with(door.request("/"), NAVIGATION)).await?;
        assert_eq!(page.status(), 503);
        assert!(page.body().contains("http-equiv=\"refresh\""));
        wait_until("its wake waits", || door.sandbox.state().leases_asked == 4).await?;
        drop(waking);
        Ok(())
    };
    let (answers, ()) = tokio::try_join!(patient, browse)?;
    assert!(answers.iter().all(|answer| answer.status() == 200));

    // In this order, so that the first page's wake cannot undo the freeze.
    let waking = door.sandbox.transition.write().await;
    door.sandbox.freeze();
    door.fetch(with(door.request("/"), NAVIGATION)).await?;
    drop(waking);
    wait_until("it wakes", || door.sandbox.state().wakes == 2).await?;
    wait_until("no lease", || door.sandbox.state().leases_held == 0).await
}

#[tokio::test]
async fn a_quick_wake_shows_no_page_and_a_slow_failure_ends_the_refreshing() -> Result<()> {
    let door = door_with(impatient()).await?;
    let browse = || door.fetch(with(door.request("/"), NAVIGATION));
    assert_eq!(browse().await?.status(), 200);

    door.sandbox.freeze();
    door.sandbox.state().refusal = Some(WakeError::Failed("no disk".into()));
    let waking = door.sandbox.transition.write().await;
    assert_eq!(browse().await?.status(), 503);
    drop(waking);
    let _next_wake_is_slow_too = door.sandbox.transition.write().await;
    let failed = browse().await?;
    assert_eq!(failed.status(), 502);
    assert!(!failed.body().contains("refresh"));
    Ok(())
}

#[tokio::test]
async fn ignored_paths_and_agents_are_served_only_while_the_sandbox_is_awake() -> Result<()> {
    let door = door_with(WakeRules {
        ignored_paths: vec!["/robots.txt".into(), "/status/*".into()],
        ignored_agents: vec!["uptime".into()],
        ..WakeRules::default()
    })
    .await?;
    for status in [503, 200] {
        for request in [
            door.request("/robots.txt?a"),
            door.request("/status/db"),
            door.request("/").header("user-agent", "Some-UptimeBot/2"),
        ] {
            assert_eq!(door.fetch(request).await?.status(), status);
        }
        assert_eq!(door.sandbox.state().wakes, usize::from(status == 200));
        assert_eq!(
            door.fetch(door.request("/robots.txt.bak")).await?.status(),
            200
        );
    }
    Ok(())
}

#[tokio::test]
async fn the_wake_rate_binds_applications_ports_but_not_the_agent() -> Result<()> {
    let per_minute = NonZeroU32::new(2);
    let door = door_with(WakeRules {
        per_minute,
        ..WakeRules::default()
    })
    .await?;
    door.sandbox.serve_http(AGENT_PORT, echo).await?;
    for _ in 0..2 {
        for _ in 0..3 {
            assert_eq!(door.fetch(door.request("/")).await?.status(), 200);
        }
        door.sandbox.freeze();
    }
    let refused = door.fetch(door.request("/")).await?;
    assert_eq!(refused.status(), 429);
    assert!((1..=31).contains(&all(&refused, "retry-after")[0].parse::<u32>()?));
    door.sandbox.state().public = true;
    let anyone = door.anonymous(INTERPRETER_PORT, "/contexts");
    assert_eq!(door.fetch(anyone).await?.status(), 403);
    assert_eq!(door.sandbox.state().wakes, 2);

    let owner = door.by_headers(AGENT_PORT, "/envs");
    let owner = owner.header("x-access-token", door.sandbox.access_token());
    assert_eq!(door.fetch(owner).await?.status(), 200);
    Ok(())
}

#[tokio::test]
async fn an_owners_limit_is_named_and_not_to_be_retried() -> Result<()> {
    let door = Door::start().await?;
    door.sandbox.state().refusal = Some(WakeError::OverLimit {
        code: "budget_spent",
    });
    let refused = door.fetch(door.request("/")).await?;
    assert_eq!(refused.status(), 402);
    assert_eq!(all(&refused, "should-retry"), ["false"]);
    assert_eq!(json(&refused)?["error_code"], "budget_spent");
    Ok(())
}
