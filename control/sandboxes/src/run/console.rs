//! What the gateway's log says of a dead VM's console, before its folder is deleted.

use std::path::Path;

use postern_common::text::{one_line, truncate};
use postern_vmm_worker::read_serial_log;

const LAST_LINES: usize = 8;
const FAULT_LINES: usize = 8;
const WIDTH: usize = 200;

/// A kernel names its fault first, and then prints more than `LAST_LINES` of registers.
const FAULT_MARKS: [&str; 5] = ["BUG:", "Oops", "[#1]", "RIP:", "Kernel panic"];

/// The end of the guest's console, and the lines before it that name a fault of its kernel.
pub fn last_console_lines(run_dir: &Path) -> String {
    excerpt(&String::from_utf8_lossy(&read_serial_log(run_dir)))
}

fn excerpt(log: &str) -> String {
    let lines: Vec<_> = log.lines().filter(|line| !line.trim().is_empty()).collect();
    let (earlier, last) = lines.split_at(lines.len().saturating_sub(LAST_LINES));
    let faults = earlier
        .iter()
        .filter(|line| FAULT_MARKS.iter().any(|mark| line.contains(mark)))
        .take(FAULT_LINES);
    faults.chain(last).map(|line| quote(line)).collect()
}

/// Escaped, so that a guest cannot steer the terminal of whoever reads the log.
fn quote(line: &str) -> String {
    let line = one_line(truncate(line.trim_end(), WIDTH));
    format!("\n  console: {line}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_is_named_though_registers_follow_it() {
        let registers = "RAX: 0\r\n".repeat(40);
        let said = excerpt(&format!(
            "booted\nBUG: unable to handle page fault\nRIP: 0010:schedule\n{registers}the end\n\n"
        ));
        assert!(said.starts_with(
            "\n  console: BUG: unable to handle page fault\n  console: RIP: 0010:schedule\n"
        ));
        assert!(said.ends_with("console: RAX: 0\n  console: the end"));
    }

    #[test]
    fn a_hostile_console_is_cut_short_and_stays_text() {
        let said = excerpt(&format!("BUG: \x1b[2J{}\n", "x".repeat(5000)).repeat(100));
        assert_eq!(said.matches("console:").count(), FAULT_LINES + LAST_LINES);
        assert!(said.len() < 4000);
        assert!(!said.contains('\x1b'));
    }
}
