//! The front door's certificate, from files or from ACME.
