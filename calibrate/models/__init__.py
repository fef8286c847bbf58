"""The supporting models: general Bayesian regressions with scikit-learn's interface."""
