//! Squid as the upstream proxy, with the access rules that it ships with.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use postern_broker::UpstreamProxy;
use postern_harness::{Process, wait_until_blocking};

use crate::fixture::{Fixture, KEY, allowing};

const ADDRESS: &str = "192.0.2.80:3128";
/// `me:sesame`.
const BASIC: &str = "bWU6c2VzYW1l";

fn fixture(policy: &str, by_name: bool) -> Result<Fixture> {
    let mut proxy: UpstreamProxy = format!("http://me:sesame@{ADDRESS}").parse()?;
    proxy.is_asked_by_name = by_name;
    Fixture::start_with(policy, |config| config.upstream_proxy = Some(proxy))
}

/// It knows only the names in `hosts`, and admits what `admitted` selects.
fn start_squid(fixture: &Fixture, hosts: &str, admitted: &str) -> Result<Process> {
    let folder = fixture.world.dir();
    fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
    fs::write(folder.join("hosts"), hosts)?;
    let settings = format!(
        "http_port {ADDRESS}
auth_param basic program /usr/lib/squid/basic_fake_auth
acl SSL_ports port 443
acl Safe_ports port 80 443 1025-65535
acl known proxy_auth me
acl admitted {admitted}
http_access deny !Safe_ports
http_access deny CONNECT !SSL_ports
http_access allow known admitted
http_access deny all
hosts_file {}/hosts
dns_nameservers {}
visible_hostname squid.example.test
pid_filename none
access_log none
cache_log /dev/null
netdb_filename none
pinger_enable off
max_filedescriptors 1024
",
        folder.display(),
        fixture.world.dns().address().ip()
    );
    fs::write(folder.join("squid.conf"), settings)?;
    // Its shared memory has fixed names, and would outlast it.
    let script = "mount -t tmpfs none /dev/shm && exec /usr/sbin/squid -N -f $PWD/squid.conf";
    let mut squid = fixture.world.internet().command("unshare");
    squid.args(["-mpf", "--kill-child", "sh", "-c", script]);
    let squid = Process::spawn(squid.current_dir(folder))?;
    let listens = || {
        fixture
            .world
            .host()
            .enter(|| TcpStream::connect(ADDRESS))
            .is_ok()
    };
    wait_until_blocking("Squid listens", listens)?;
    Ok(squid)
}

#[test]
fn plain_http_goes_in_absolute_form_and_shows_no_password() -> Result<()> {
    let fixture = fixture("allow: [a.example.test, down.example.test]", false)?;
    let plain = fixture.world.http("a.example.test").start()?;
    let _secure = fixture.world.https("a.example.test").start()?;
    fixture.world.address_of("down.example.test")?;
    let _squid = start_squid(&fixture, "", "src all")?;

    assert_eq!(fixture.status("https://a.example.test/")?, 200);
    let twice = "curl -sSf -d hello 'http://a.example.test/a?b=1' http://a.example.test/c";
    fixture.run(twice)?;
    let request = &plain.requests()[0];
    assert!(request.header("via").unwrap().contains("squid"));
    assert_eq!(request.header("host"), Some("a.example.test"));
    assert_eq!(request.header("proxy-authorization"), None);
    assert_eq!(
        (&request.body[..], request.uri.query()),
        (&b"hello"[..], Some("b=1"))
    );

    let (status, page) = fixture.curl("http://down.example.test/")?;
    assert!(status == 503 && !page.contains(BASIC), "{page}");
    fixture.refusal(403, "-X TRACE -H Max-Forwards:0 http://a.example.test/")?;
    Ok(())
}

#[test]
fn by_name_a_domain_list_works_and_the_gateway_needs_no_public_dns() -> Result<()> {
    let policy = allowing("{host: api.example.test, credential: api}, '*.example.test'");
    let fixture = fixture(&policy, true)?;
    let world = &fixture.world;
    let api = world.https("api.example.test").requiring_key(KEY).start()?;
    let web = world.https("www.example.test").start()?;
    let _plain = world.http("www.example.test").start()?;
    let unlisted = world.https("unlisted.example.test").start()?;
    let mut hosts = String::new();
    for (name, origin) in [("api.example.test", &api), ("www.example.test", &web)] {
        hosts += &format!("{} {name}\n", origin.address().ip());
        world.dns().remove(name);
    }
    let _squid = start_squid(
        &fixture,
        &hosts,
        "dstdomain -n api.example.test www.example.test",
    )?;

    for url in [
        "https://api.example.test",
        "https://www.example.test",
        "http://www.example.test",
    ] {
        assert_eq!(fixture.status(url)?, 200, "{url}");
    }
    fixture.fails("curl -sS https://unlisted.example.test")?;
    fixture.fails("getent hosts other.test")?;
    assert_eq!(unlisted.connections(), 0);
    Ok(())
}
