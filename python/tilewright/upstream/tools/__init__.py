"""Commands for looking at what the compiler does."""
