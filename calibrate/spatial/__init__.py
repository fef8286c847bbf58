"""The spatially varying additive model, in its `operational` and `thesis` presets."""
