"""The measurements that notebooks run live. `benchmarks/` records them on an H100."""
