//! Egress policy: the language, the decision, its log, and the sandbox's network.
