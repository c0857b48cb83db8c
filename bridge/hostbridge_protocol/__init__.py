"""What the kernel, the guest and the host agree on. It opens no socket, and files only as its importer."""
