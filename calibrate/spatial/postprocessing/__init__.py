"""The post-processor: a neural network that turns the normal prediction of each component into quantiles."""
