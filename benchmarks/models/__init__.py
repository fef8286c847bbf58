"""The Bayesian models against their papers and against other samplers."""
