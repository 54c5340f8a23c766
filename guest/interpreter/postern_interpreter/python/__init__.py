"""What runs in a Python kernel, and in the process that kernels are forked from."""
