"""Kernels that exercise every instruction, to compare the simulator with a real GPU. See docs/simulator.md."""
