"""The code interpreter that runs inside a sandbox.

The server (this folder) uses the standard library alone. Each context has a kernel: a process that
reads commands from one pipe and writes events, as lines of JSON, to another.
"""
