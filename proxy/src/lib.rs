//! The front door: port URLs, tokens and wake on first request.
