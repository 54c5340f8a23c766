//! Commands that `exec -d` started.

use crate::Route;

pub(crate) fn routes() -> Vec<Route> {
    Vec::new()
}
