"""Programs that run a workload, each started cold in a process of its own."""
