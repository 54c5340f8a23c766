//! The database on a bad day: full, damaged, pooled or silent.
