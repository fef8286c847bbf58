"""Accuracy against real and simulated observations."""
