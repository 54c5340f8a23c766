//! The top-level `--help`, whose commands stand in groups. Clap itself has one heading for all.

use std::fmt::Write;

use clap::Command;

const GROUPS: [(&str, &[&str]); 9] = [
    ("On this machine", &["run", "runs", "guard"]),
    (
        "Sandboxes",
        &["create", "ls", "inspect", "freeze", "wake", "kill"],
    ),
    (
        "Working in a sandbox",
        &[
            "exec",
            "shell",
            "ssh",
            "ssh-config",
            "jobs",
            "attach",
            "cp",
            "run-code",
            "url",
            "token",
            "forward",
        ],
    ),
    ("Working together", &["volume", "networks"]),
    (
        "Policy and credentials",
        &["policy", "requests", "approve", "reject", "secret", "log"],
    ),
    (
        "Versions and templates",
        &[
            "snapshot", "versions", "rollback", "reset", "fork", "template", "backup", "backups",
            "restore",
        ],
    ),
    ("Access", &["key", "identity", "limit", "usage", "audit"]),
    (
        "The gateway",
        &[
            "up",
            "env",
            "doctor",
            "prepare",
            "node",
            "database",
            "master-key",
        ],
    ),
    ("Other tools", &["skill", "completions"]),
];

pub(super) fn grouped(cli: Command) -> Command {
    let styles = cli.get_styles();
    let header = styles.get_header();
    let literal = styles.get_literal();
    let widths = cli.get_subcommands().map(|it| it.get_name().len());
    let width = widths.max().unwrap_or(0);
    let mut template = String::from("{about}\n\n{usage-heading} {usage}\n\n");
    for (heading, names) in GROUPS {
        let _ = writeln!(template, "{header}{heading}:{header:#}");
        for name in names {
            let about = cli.find_subcommand(name).and_then(Command::get_about);
            let about = about.map(ToString::to_string).unwrap_or_default();
            let _ = writeln!(template, "  {literal}{name:width$}{literal:#}  {about}");
        }
        template.push('\n');
    }
    let _ = write!(
        template,
        "{header}Options:{header:#}\n{{options}}{{after-help}}"
    );
    cli.help_template(template)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Cli;

    #[test]
    fn the_help_lists_each_command_once_with_its_purpose() {
        let cli = Cli::command();
        let help = grouped(cli.clone()).render_help().to_string();
        for command in cli.get_subcommands() {
            let start = format!("  {} ", command.get_name());
            let lines = Vec::from_iter(help.lines().filter(|it| it.starts_with(&start)));
            assert_eq!(lines.len(), 1, "{start} in {help}");
            assert!(lines[0].ends_with(&command.get_about().unwrap().to_string()));
        }
        let listed: usize = GROUPS.iter().map(|(_, names)| names.len()).sum();
        assert_eq!(listed, cli.get_subcommands().count());
    }
}
