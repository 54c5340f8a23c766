//! The little of the QEMU Machine Protocol that the worker needs.

use std::path::Path;

use serde_json::{Value, json};

use crate::Error;
use crate::control::Channel;
use crate::error::{Result, printable};

pub struct Qmp {
    channel: Channel,
    greeting: Value,
    resumed: bool,
}

impl Qmp {
    pub fn connect(run_dir: &Path) -> Result<Self> {
        let mut channel = Channel::connect(run_dir)?;
        // What was meant for an earlier connection may come first.
        let greeting = loop {
            let message: Value = channel.receive()?;
            if message.get("QMP").is_some() {
                break message;
            }
        };
        let mut qmp = Self {
            channel,
            greeting,
            resumed: false,
        };
        qmp.execute("qmp_capabilities", json!({}))?;
        Ok(qmp)
    }

    /// QEMU's major and minor version.
    pub fn version(&self) -> (u64, u64) {
        let part = |name| self.greeting["QMP"]["version"]["qemu"][name].as_u64();
        (part("major").unwrap_or(0), part("minor").unwrap_or(0))
    }

    pub fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({"execute": command, "arguments": arguments, "id": command});
        self.channel.send(&request)?;
        loop {
            let mut message = self.receive()?;
            if message["id"] != command {
                continue;
            }
            return match message.get_mut("return") {
                Some(value) => Ok(value.take()),
                None => {
                    let cause = printable(message["error"]["desc"].as_str().unwrap_or_default());
                    Err(Error::Worker(format!("QEMU refused {command}: {cause}")))
                }
            };
        }
    }

    pub fn wait_until_resumed(&mut self) -> Result<()> {
        while !self.resumed {
            self.receive()?;
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<Value> {
        let message: Value = self.channel.receive()?;
        self.resumed |= message["event"] == "RESUME";
        Ok(message)
    }
}
