"""Models that learn both how to measure and how to recover."""
