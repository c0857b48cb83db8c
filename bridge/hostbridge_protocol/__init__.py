"""What the kernel, the guest and the host agree on. Standard library only, and no I/O."""
