//! A host whose disk or memory is full.
