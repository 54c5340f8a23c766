//! `postern forward`.
