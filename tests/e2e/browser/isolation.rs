//! Which pages may use a private preview, and what the others are told.

use super::{DOMAIN, Fixture, in_each_browser, start_app};
use crate::support::Gateway;

in_each_browser!(
    a_hostile_page_gets_nothing_from_its_neighbour,
    a_hostile_page_reads_and_posts_nothing_even_without_tls,
    a_front_end_uses_its_api_on_another_port,
    a_private_preview_works_in_a_frame_behind_a_balancer,
    errors_are_pages_that_say_what_to_do,
);

fn play_neighbours(fixture: &Fixture, gateway: &Gateway) {
    let names = ["victim", "hostile"];
    let _apps = names.map(|name| start_app(gateway, name, &[]));
    fixture.play(gateway, "neighbours.js", &[]);
    gateway.run("kill victim hostile");
}

fn a_hostile_page_gets_nothing_from_its_neighbour(fixture: &Fixture) {
    fixture.at_both_domains(|gateway| play_neighbours(fixture, gateway));
}

fn a_hostile_page_reads_and_posts_nothing_even_without_tls(fixture: &Fixture) {
    let gateway = Gateway::start_with(&fixture.world, &["--domain", DOMAIN]);
    play_neighbours(fixture, &gateway);
}

fn a_front_end_uses_its_api_on_another_port(fixture: &Fixture) {
    fixture.at_both_domains(|gateway| {
        let _private = start_app(gateway, "private", &[]);
        let _public = start_app(gateway, "public", &["--public"]);
        fixture.play(gateway, "ports.js", &["private", "public"]);
        gateway.run("kill private public");
    });
}

fn a_private_preview_works_in_a_frame_behind_a_balancer(fixture: &Fixture) {
    let flags = format!(
        "--public-url https://{DOMAIN}:8443 --trusted-proxy 127.0.0.1 \
         --frame-ancestor https://*.product.test:8443"
    );
    let gateway = Gateway::start_with(&fixture.world, &flags.split(' ').collect::<Vec<_>>());
    let _app = start_app(&gateway, "victim", &[]);
    fixture.play(&gateway, "framed.js", &[]);
}

fn errors_are_pages_that_say_what_to_do(fixture: &Fixture) {
    fixture.at_both_domains(|gateway| {
        let _app = start_app(gateway, "victim", &[]);
        fixture.play(gateway, "pages.js", &[]);
        gateway.run("kill victim");
    });
}
