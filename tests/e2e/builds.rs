//! Builds under enforcement, their uploads, and cached boots.
