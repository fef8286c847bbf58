"""Markov chain Monte Carlo: the chain runner, diagnostics, likelihoods, priors and regression samplers.

Import from the submodules, so that prediction from a stored fit does not load numba.

Throughout the package, a quadratic log likelihood in coefficients b is written `score'b - b' gram b / 2`. For a single
coefficient, `gram` is called `information`.
"""
