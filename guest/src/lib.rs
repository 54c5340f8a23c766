//! PID 1 in the VM.
