//! The web console: its files, and the routes that it needs beyond the rest of the API.

mod files;
mod overview;
mod review;
mod tallies;
mod terminal;

use crate::{Route, Scope, log};

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::open("/", files::from_root)
            .about("Go to the console")
            .reply::<()>(307),
        Route::open("/console/", files::from_folder)
            .about("Go to the console")
            .reply::<()>(307),
        Route::open("/console", files::page)
            .about("The web console")
            .reply_as(200, "text/html"),
        Route::open("/console/{*file}", files::file)
            .about("A file of the console")
            .reply_as(200, "*/*"),
        Route::get("/sandbox-overview", Scope::Read, overview::search)
            .about("Count and search the sandboxes that the key sees, of every owner")
            .for_limited_keys()
            .query::<overview::Filter>()
            .reply::<overview::Overview>(200),
        Route::get("/log/targets", Scope::Read, tallies::by_target)
            .about("Count the decisions that are alike, the latest first")
            .for_limited_keys()
            .query::<log::Parameters>()
            .reply::<tallies::Tallies>(200),
        Route::get("/log/hosts", Scope::Read, tallies::by_host)
            .about("Count the traffic to each host, the busiest first")
            .for_limited_keys()
            .query::<log::Parameters>()
            .reply::<tallies::Tallies>(200),
        Route::post("/policy-reviews", Scope::Read, review::review)
            .about("Check a draft of a policy, run its tests and compare it; nothing is changed")
            .for_limited_keys()
            .body_with_policy::<review::PolicyDraft>()
            .reply::<review::PolicyReview>(200),
        Route::get("/sandboxes/{id}/terminal", Scope::Exec, terminal::open)
            .about("Open a shell on a terminal, over a WebSocket")
            .wakes()
            .audited_as_use()
            .query::<terminal::TerminalOptions>()
            .reply::<()>(101),
    ]
}
