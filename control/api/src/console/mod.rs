//! The web console: its files, and the routes that it needs beyond the rest of the API.

mod files;
mod review;
mod terminal;

use crate::{Route, Scope};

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
