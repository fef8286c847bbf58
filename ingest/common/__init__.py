"""Utilities that every layer except `configs` may import. They depend on nothing but `configs`."""
