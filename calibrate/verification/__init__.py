"""Out-of-sample verification: baseline forecasters, cross-validation folds and scores."""
