//! One tenant's policies, and what they cannot do to another's.
