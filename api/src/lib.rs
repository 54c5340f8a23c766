//! REST routes and API keys.
