"""What the commands in benchmark_scripts/ share."""
