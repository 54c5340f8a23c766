//! Caps, usage and budgets.
