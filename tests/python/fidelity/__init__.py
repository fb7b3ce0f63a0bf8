"""Kernels that exercise every instruction, and what a real GPU made of them. See docs/simulator.md."""
