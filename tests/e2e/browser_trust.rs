//! Real browsers load an intercepted host, with no flag that concerns certificates.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::process::Command;

use nix::mount::{MsFlags, mount};
use postern_harness::{Origin, World};

use crate::support::{Gateway, Run, assert_contains, enter_own_mounts};

const KEY: &str = "made-up-key";
const POLICY: &str = "allow: [{host: api.example.test, credential: api}]
credentials: {api: {secret: key, as: bearer}}";
const LOAD: &str = "--headless --no-sandbox --disable-gpu --dump-dom https://api.example.test/";
const GREETING: &str = "hello from api.example.test";
/// Puts the host's headless shell, which Playwright also uses, in one folder with its libraries.
const GATHER: &str = r#"mkdir browser; cd /usr/lib/chromium
cp chromium-headless-shell headless_* icudtl.dat *snapshot*.bin "$0"
set -- /usr/lib/x86_64-linux-gnu/lib*softokn3.so /usr/lib/x86_64-linux-gnu/libfreebl*3.so
cp "$@" $(ldd chromium-headless-shell "$@" | awk '/=>/ { print $3 }' | sort -u |
    grep -Ev '/lib(c|m|dl|pthread|resolv)\.so') "$0""#;

fn start(world: &World) -> (Gateway<'_>, Origin) {
    let origin = world.https("api.example.test").requiring_key(KEY);
    let origin = origin.start().unwrap();
    let gateway = Gateway::start(world);
    gateway.set_secret("key", "api.example.test", KEY);
    gateway.write("policy.yaml", POLICY);
    fs::create_dir(gateway.path("user")).unwrap();
    (gateway, origin)
}

fn guarded(gateway: &Gateway, script: &str) -> String {
    let mut command = gateway.guard("--policy policy.yaml", script);
    command.env("HOME", gateway.path("user")).succeed()
}

#[test]
fn chromium_under_guard_trusts_the_gateway_and_the_users_own_browser_does_not() {
    let world = World::start().unwrap();
    let (gateway, _origin) = start(&world);
    assert_contains(&guarded(&gateway, &format!("chromium {LOAD}")), GREETING);
    assert_eq!(fs::read_dir(gateway.path("user")).unwrap().count(), 0);
    // The second run finds the database that the first one made.
    for _ in 0..2 {
        let mut command = gateway.guard(
            "--policy policy.yaml --write user",
            &format!("chromium {LOAD}"),
        );
        assert_contains(
            &command.env("HOME", gateway.path("user")).succeed(),
            GREETING,
        );
    }
    let modules = fs::read_to_string(gateway.path("user/.pki/nssdb/pkcs11.txt"));
    assert_eq!(modules.unwrap(), "");
}

#[test]
fn so_does_that_of_a_sudo_user_whose_links_lead_root_nowhere() {
    const NONE: Option<&str> = None;
    enter_own_mounts();
    let world = World::start().unwrap();
    let (gateway, _origin) = start(&world);
    let home = tempfile::tempdir().unwrap();
    let home = home.path();
    chown(home, Some(4242), Some(4242)).unwrap();
    let accounts = fs::read_to_string("/etc/passwd").unwrap();
    let account = format!("made-up:x:4242:4242::{}:/bin/sh", home.display());
    gateway.write("passwd", &format!("{accounts}{account}\n"));
    let passwd = gateway.path("passwd");
    mount(Some(&passwd), "/etc/passwd", NONE, MsFlags::MS_BIND, NONE).unwrap();
    let as_user = |script: &str| {
        let policy = format!(
            "--write . --policy {}",
            gateway.path("policy.yaml").display()
        );
        let mut command = gateway.guard(&policy, script);
        command.env("SUDO_UID", "4242").current_dir(home);
        command.finish().expect_code(0)
    };

    symlink(gateway.path("user"), home.join(".pki")).unwrap();
    assert_contains(&as_user("true").stderr, "Chromium will refuse");
    assert_eq!(fs::read_dir(gateway.path("user")).unwrap().count(), 0);

    fs::remove_file(home.join(".pki")).unwrap();
    assert_contains(&as_user(&format!("chromium {LOAD}")).stdout, GREETING);
    assert_eq!(home.join(".pki/nssdb").metadata().unwrap().uid(), 4242);
}

/// Chromium answers a change with `ERR_NETWORK_CHANGED`.
#[test]
fn a_guarded_command_starts_with_addresses_that_do_not_change() {
    let world = World::start().unwrap();
    let (gateway, _origin) = start(&world);
    let twice = "cat /proc/net/if_inet6; echo later; sleep 3; cat /proc/net/if_inet6";
    let addresses = guarded(&gateway, twice);
    let (first, later) = addresses.split_once("\nlater\n").unwrap();
    assert_eq!(first, later);
}

#[test]
#[ignore = "slow: make test-full"]
fn firefox_and_the_headless_shell_under_guard_trust_the_gateway() {
    let world = World::start().unwrap();
    let (gateway, origin) = start(&world);
    // Its own sandbox cannot map root into a user namespace without capabilities.
    let firefox = "env MOZ_ASSUME_USER_NS=0 firefox-esr --headless --screenshot $HOME/page.png https://api.example.test/";
    guarded(&gateway, &format!("timeout 200 {firefox}"));
    assert!(!origin.requests().is_empty());
    let page = guarded(&gateway, &format!("chromium-headless-shell {LOAD}"));
    assert_contains(&page, GREETING);
}

#[test]
#[ignore = "slow: make test-full"]
fn chromium_in_a_guest_trusts_the_gateway() {
    let world = World::start().unwrap();
    let (gateway, _origin) = start(&world);
    let mut gather = Command::new("sh");
    gather.args(["-ec", GATHER]).arg(gateway.path("browser"));
    gather.current_dir(gateway.path("")).succeed();
    gateway.run("create --name box --policy policy.yaml");
    gateway.run("cp browser box:");
    let load = format!(
        "LD_LIBRARY_PATH=$PWD/browser browser/chromium-headless-shell --single-process {LOAD}"
    );
    assert_contains(&gateway.shell("box", &load).succeed(), GREETING);
}
