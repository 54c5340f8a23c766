//! `postern skill`.

use std::fs;
use std::io::stdout;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::output;

const TEXT: &str = include_str!("SKILL.md");

#[derive(clap::Args)]
pub struct Skill {
    /// Where SKILL.md goes, such as .claude/skills/postern; `-` prints it
    #[arg(value_name = "DIR", default_value = ".", value_hint = clap::ValueHint::DirPath)]
    folder: PathBuf,
    /// Replace a SKILL.md that differs
    #[arg(long)]
    force: bool,
}

impl Skill {
    pub fn run(self) -> Result<()> {
        if self.folder.as_os_str() == "-" {
            return output::write_all(stdout().lock(), TEXT.as_bytes());
        }
        let path = self.folder.join("SKILL.md");
        let shown = output::one_line(&path.to_string_lossy());
        let differs = fs::read(&path).is_ok_and(|old| !old.is_empty() && old != TEXT.as_bytes());
        ensure!(
            self.force || !differs,
            "{shown} exists and differs; name another folder, or replace it with --force"
        );
        fs::create_dir_all(&self.folder)
            .and_then(|()| fs::write(&path, TEXT))
            .with_context(|| format!("cannot write {shown}"))?;
        eprintln!("Wrote {shown}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use clap::Parser;

    use super::TEXT;
    use crate::cli::Cli;

    /// Fenced blocks and inline code alike, as both lie between backticks.
    fn commands() -> Vec<&'static str> {
        let code = TEXT.split('`').skip(1).step_by(2).flat_map(str::lines);
        code.filter(|line| line.starts_with("postern ")).collect()
    }

    #[test]
    fn every_command_in_the_skill_parses() {
        assert!(commands().len() >= 15);
        for line in commands() {
            // A real shell splits the words, and a function stands in for the program.
            let script = format!("postern() {{ printf '%s\\0' postern \"$@\"; exit; }}\n{line}");
            let split = Command::new("sh").args(["-c", &script]).output().unwrap();
            assert!(split.status.success(), "{line}");
            let words = String::from_utf8(split.stdout).unwrap();
            match Cli::try_parse_from(words.split_terminator('\0')) {
                Err(error) if error.use_stderr() => panic!("{line}\n{error}"),
                _ => {}
            }
        }
    }

    #[test]
    fn the_front_matter_names_and_describes_the_skill() {
        let lines: Vec<_> = TEXT.lines().take(4).collect();
        assert_eq!(
            [lines[0], lines[1], lines[3]],
            ["---", "name: postern", "---"]
        );
        let description = lines[2].strip_prefix("description: ").unwrap();
        assert!(description.len() <= 1024 && !description.contains(": "));
    }
}
