"""Tilewright: an independent compiler for the TileLang kernel language."""
