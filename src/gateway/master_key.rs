//! Where a home's master key comes from, and whether a copy is kept elsewhere.
