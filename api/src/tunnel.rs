//! Raw TCP to a port.

pub(crate) fn routes() -> Vec<crate::Route> {
    Vec::new()
}
