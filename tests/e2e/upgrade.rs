//! Homes that the last release wrote.
