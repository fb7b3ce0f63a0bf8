"""Random tile programs, judged by NumPy. docs/random-programs.md says how to run them."""
