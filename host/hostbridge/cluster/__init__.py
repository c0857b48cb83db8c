"""Scale-out on Ray: guests and kernels run on its nodes, while keys, broker, ledger and store stay in the host."""
