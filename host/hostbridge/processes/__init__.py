"""Starting, confining and ending the processes that kernels and guests run in."""
