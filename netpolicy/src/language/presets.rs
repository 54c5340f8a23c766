//! The policies of `policies/`, built into the binary.

macro_rules! presets {
    ($($name:literal),*) => {
        pub(super) const NAMES: [&str; [$($name),*].len()] = [$($name),*];

        pub(super) fn text(name: &str) -> Option<&'static str> {
            match name {
                $($name => Some(include_str!(concat!("../../../policies/", $name, ".yaml"))),)*
                _ => None,
            }
        }
    };
}

presets!(
    "open",
    "none",
    "github",
    "github-readonly",
    "openai",
    "anthropic",
    "huggingface"
);
