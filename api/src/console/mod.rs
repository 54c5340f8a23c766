//! The console's routes.

pub(crate) fn routes() -> Vec<crate::Route> {
    Vec::new()
}
