"""Compilation, the memory layout shared with compiled code, threads and run-time estimates."""
