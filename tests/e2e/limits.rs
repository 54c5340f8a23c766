//! Caps, usage and budgets.

use postern_harness::World;
use serde_json::json;

use crate::support::{Gateway, assert_contains, wait_until};

#[test]
fn caps_refuse_more_and_an_empty_budget_freezes_but_loses_nothing() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let key = gateway.run("key create --owner team --scope read,create,exec");
    let limits = |gateway: &Gateway| gateway.api_as(&key, "GET", "/limits", "").json();
    let used = |gateway: &Gateway, meter: &str| limits(gateway)["usage"][meter].as_f64().unwrap();
    let id = gateway.run_as(&key, "create --name first --public");
    gateway.run_as(&key, "exec first -- sh -c date>/dev/shm/mark");
    let mark = gateway.run_as(&key, "exec first -- cat /dev/shm/mark");

    gateway.run("limit team --sandboxes 2 --running 1 --templates 0");
    let refused = gateway.api_as(&key, "POST", "/v2/sandboxes", "{}");
    assert_eq!(
        (refused.status, &refused.json()["error_code"]),
        (429, &json!("cap_reached"))
    );
    gateway.refuses_as(&key, "fork first", "1 running VMs");
    gateway.refuses_as(&key, "snapshot first --name kept", "0 templates");
    gateway.run("limit team --running none --memory 1536M");
    gateway.refuses_as(&key, "create", "1536 MiB of running memory");
    gateway.run("limit team --memory none --cpus 3");
    gateway.refuses_as(&key, "create", "3 running CPUs");
    gateway.run_as(&key, "freeze first");
    gateway.run_as(&key, "create --name second");
    gateway.refuses_as(&key, "create", "2 sandboxes");
    gateway.run("limit team --cpus none --stored 1M");
    gateway.refuses_as(&key, "snapshot second", "stored bytes");
    let now = limits(&gateway);
    assert_eq!(
        json!([
            now["caps"]["sandboxes"],
            now["caps"]["running"],
            now["current"]["sandboxes"],
            now["current"]["memoryMB"]
        ]),
        json!([2, null, 2, 1024])
    );
    let saved = gateway.inspect(&id)["saved_bytes"].as_u64().unwrap();
    let live = now["current"]["storedBytes"].as_u64().unwrap() - saved;
    assert!((1..4 << 20).contains(&live), "the second's disk is {live}");
    gateway.refuses("limit team --cpu-price none", "not accepted");

    // CPU time alone drains it.
    let before = used(&gateway, "cpuSeconds");
    gateway.run("limit team --stored none --budget 2 --memory-price 0 --stored-price 0");
    gateway.run_as(&key, "exec first -d -- timeout 20 sha1sum /dev/zero");
    wait_until("both freeze", || {
        limits(&gateway)["current"]["running"] == 0 && gateway.state(&id) == "frozen"
    });
    assert!(
        used(&gateway, "cpuSeconds") >= before + 2.0 && used(&gateway, "memoryGibSeconds") > 0.0
    );

    let (cpu, memory, stored) = (
        used(&gateway, "cpuSeconds"),
        used(&gateway, "memoryGibSeconds"),
        used(&gateway, "storedGibHours"),
    );
    gateway.stop();
    gateway.up();
    let close = |a: f64, b: f64| (a - b).abs() < 1e-6;
    assert!(
        close(used(&gateway, "cpuSeconds"), cpu)
            && close(used(&gateway, "memoryGibSeconds"), memory)
    );
    assert!(used(&gateway, "storedGibHours") > stored);
    let by_url = gateway.get(&gateway.port_host(&id, 80), "/", &[]);
    for refused in [
        gateway.api_as(&key, "POST", "/sandboxes/first/wake", ""),
        gateway.api_as(&key, "POST", "/sandboxes/first/fork", ""),
        gateway.api_as(&key, "POST", "/sandboxes/first/reset", ""),
        by_url,
    ] {
        assert_eq!(
            (refused.status, &refused.json()["error_code"]),
            (402, &json!("budget_exhausted"))
        );
    }
    assert_contains(&gateway.run_as(&key, "usage"), "2/2");
    gateway.run_as(&key, "versions first");
    gateway.run_as(&key, "freeze first");
    gateway.run_as(&key, "kill second");
    assert_eq!(limits(&gateway)["current"]["sandboxes"], 1);
    assert_eq!(
        gateway.api("GET", "/limits", "").json()["budget"],
        json!(null)
    );

    gateway.run("limit team --budget 1000");
    assert_eq!(
        gateway.run_as(&key, "exec first -- cat /dev/shm/mark"),
        mark
    );

    // A fork goes on paying for what it needs of a source that is gone.
    let saved = gateway.inspect(&id)["saved_bytes"].as_u64().unwrap();
    gateway.run_as(&key, "fork first");
    gateway.run_as(&key, "kill first");
    assert!(limits(&gateway)["current"]["storedBytes"].as_u64().unwrap() > saved / 2);
}
