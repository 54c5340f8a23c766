//! The builds that are running on this node.

#[derive(Default)]
pub struct Builds {}
