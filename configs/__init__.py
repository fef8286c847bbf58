"""Typed settings, the built-in presets, and the error that every layer raises for bad input."""
