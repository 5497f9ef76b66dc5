"""Models that recover signals from the measurements of a given operator."""
