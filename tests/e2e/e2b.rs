//! E2B's REST routes, as the wire shows them.
