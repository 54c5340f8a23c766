//! `run-code` and the code interpreter.
