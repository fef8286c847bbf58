"""The official outlook, and the files, images and pages that render it; and figures of a fitted model."""

# Lazy, so that a command that draws nothing does not import matplotlib.
lazy from smokecal.maps.effect_plots import plot_effects, plot_hourly_maps, plot_ring_correlations, plot_shrinkage

__all__ = ["plot_effects", "plot_hourly_maps", "plot_ring_correlations", "plot_shrinkage"]
