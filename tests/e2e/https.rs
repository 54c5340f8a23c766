//! HTTPS, from files and from ACME.
