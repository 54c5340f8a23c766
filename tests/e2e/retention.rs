//! What is deleted, and what never is.
