//! Sandbox lifecycle and versions: joins a worker, a network and a policy.
