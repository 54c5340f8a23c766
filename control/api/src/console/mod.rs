//! The web console: its files, and the routes that it needs beyond the rest of the API.

mod files;
mod review;
mod shell;
mod terminal;

use crate::{Route, Scope};

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::open("/", "Go to the console", files::from_root).reply::<()>(307),
        Route::open("/console/", "Go to the console", files::from_folder).reply::<()>(307),
        Route::open("/console", "The web console", files::page).reply_as(200, "text/html"),
        Route::open("/console/{*file}", "A file of the console", files::file).reply_as(200, "*/*"),
        Route::post(
            "/policy-reviews",
            Scope::Read,
            "Check a draft of a policy, run its tests and compare it; nothing is changed",
            review::review,
        )
        .for_grants()
        .body_with_policy::<review::PolicyDraft>()
        .reply::<review::PolicyReview>(200),
        Route::get(
            "/sandboxes/{id}/terminal",
            Scope::Exec,
            "Open a shell on a terminal, over a WebSocket",
            terminal::open,
        )
        .wakes()
        .query::<terminal::TerminalOptions>()
        .reply::<()>(101),
    ]
}
