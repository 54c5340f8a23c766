//! What builds leave behind: cached boots and templates' rows.

use super::*;

/// Each size that a tenant tries is charged to it and listed, and goes by its cap, by age, or by `prune`.
#[test]
#[ignore = "slow: make test-full"]
fn cached_boots_are_charged_listed_and_collected() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    let key = gateway.run(&format!("key create --owner team {SCOPES}"));
    let try_size = |gateway: &Gateway, size: &str| {
        let id = gateway.run_as(&key, &format!("create {size}"));
        gateway.run_as(&key, &format!("kill {id}"));
    };
    let sizes = |gateway: &Gateway| {
        let cached = list(gateway, "template cache --owner team").into_iter();
        Vec::from_iter(cached.map(|it| it["memory_mib"].clone()))
    };
    try_size(&gateway, "--memory 256M");
    let first = stored_bytes(&gateway, &key);
    assert!(first > 10 << 20, "{first} bytes are charged");
    try_size(&gateway, "--memory 320M --disk 11G");
    let second = stored_bytes(&gateway, &key) - first;
    assert_eq!(sizes(&gateway), [320, 256]);
    assert_contains(&gateway.run_as(&key, "template cache"), "256M");
    assert_eq!(stored_bytes(&gateway, &gateway.key()), 0);

    // A cache takes at most half of the cap, and the longest unused goes first.
    gateway.run(&format!(
        "limit team --stored {}M",
        (2 * second + first) >> 20
    ));
    wait_until("one is evicted", || sizes(&gateway) == [320]);
    wait_until("that is logged", || {
        gateway.output().contains("has no room for it")
    });
    assert_eq!(stored_bytes(&gateway, &key), second);

    // Under a cap that leaves the cache no room, a sandbox still starts in any size.
    gateway.run("limit team --stored 20M");
    wait_until("the other is evicted", || sizes(&gateway).is_empty());
    try_size(&gateway, "--memory 256M");
    assert_eq!(stored_bytes(&gateway, &key), 0);
    wait_until("only `base` is left", || {
        gateway.entries("versions").len() == 1
    });

    gateway.run("limit team --stored none");
    try_size(&gateway, "--memory 256M");
    gateway.stop();
    // Copies of it, as ten more sizes and one that is eight days old.
    let copies = "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 10)
        INSERT INTO templates (name, fingerprint, variant, definition, version, created_at)
        SELECT name, fingerprint, replace(variant, '-256-', '-' || (300 + i) || '-'), definition,
          version, created_at - CASE i WHEN 10 THEN 8 * 86400000 ELSE 1 + i END
        FROM templates, n WHERE variant LIKE '%-256-%'";
    sql(&gateway, copies);
    // Time from before the home's first start counts for no age.
    let path = gateway.home().join("clock.json");
    let mut clock: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    clock["gaps"] = json!([]);
    fs::write(path, clock.to_string()).unwrap();
    gateway.up();
    wait_until("eight are left", || {
        sizes(&gateway) == [256, 300, 301, 302, 303, 304, 305, 306]
    });
    wait_until("age is logged", || {
        gateway.output().contains("unused for 7 days")
    });
    assert!(stored_bytes(&gateway, &key) > 10 << 20);

    let stranger = gateway.run(&format!("key create --owner other {SCOPES}"));
    gateway.run_as(&stranger, "template prune");
    assert_eq!(sizes(&gateway).len(), 8);
    gateway.run_as(&key, "template prune");
    assert_eq!(stored_bytes(&gateway, &key), 0);
    assert_eq!(gateway.entries("versions").len(), 1);
}

/// After an upgrade of the VMM, or damage, the same `create` succeeds. A snapshot's memory is kept.
#[test]
#[ignore = "slow: make test-full"]
fn a_template_boots_again_when_its_cached_boot_cannot_resume() {
    const BOOT: &str = "name = 'base' AND variant <> ''";
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.run("create --name first");
    gateway.run("snapshot first --name kept");
    gateway.run("kill first");
    gateway.stop();
    outdate(&gateway, BOOT);
    let kept = outdate(&gateway, "name = 'kept'");
    gateway.up();

    gateway.run("create --name second");
    assert_eq!(gateway.shell("second", "echo alive").succeed(), "alive");
    assert_contains(&gateway.output(), "an older VMM");
    gateway.refuses(
        "create --template kept",
        "the snapshot \"kept\" cannot be resumed",
    );
    assert_contains(&gateway.run("template ls"), "kept");
    assert!(kept.exists());
    gateway.run("kill second");

    gateway.stop();
    let boot = folder_of(&gateway, BOOT);
    fs::write(boot.join("manifest.json"), "damaged").unwrap();
    // And beneath it, a file of the template itself.
    let root = folder_of(&gateway, "name = 'base' AND variant = ''");
    fs::write(root.join("initramfs"), "damaged").unwrap();
    gateway.up();
    gateway.run("create --name third");
    assert_eq!(gateway.shell("third", "echo alive").succeed(), "alive");
    assert!(!boot.exists());
}

#[test]
fn an_unreadable_row_harms_only_its_template() {
    let world = World::start().unwrap();
    let mut gateway = Gateway::start(&world);
    gateway.run("create --name first");
    for name in ["good", "garbled", "mistyped"] {
        gateway.run(&format!("snapshot first --name {name}"));
    }
    gateway.run("kill first");
    gateway.stop();
    sql(
        &gateway,
        "UPDATE templates SET definition = '{' WHERE name IN ('garbled', 'base') AND variant = ''",
    );
    sql(
        &gateway,
        "UPDATE templates SET definition = x'ff00', created_at = 'never' WHERE name = 'mistyped'",
    );
    gateway.up();

    let listed = list(&gateway, "template ls");
    let source =
        |name: &str| listed.iter().find(|it| it["name"] == name).unwrap()["source"].to_string();
    assert_contains(&source("good"), "a snapshot");
    gateway.run("create --name second --template good");
    gateway.run("snapshot second --name another");
    for name in ["garbled", "mistyped"] {
        assert_contains(&source(name), "damaged");
        gateway.refuses(
            &format!("create --template {name}"),
            &format!("template rm {name}"),
        );
        gateway.run(&format!("template rm {name}"));
    }
    // A built-in one is imported again.
    gateway.run("create --name third");
    assert!(!gateway.run("template ls").contains("damaged"));
}
