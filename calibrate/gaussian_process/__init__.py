"""Gaussian-process building blocks: kernels, kriging, state-space filtering and simulation."""
