"""Measurements of skill and speed. Run each from the checkout, as `python -m benchmarks.speed.hourly_cycle`."""
