"""Past daily exposure: estimates between monitors, joint draws, attribution to smoke, and validation."""
