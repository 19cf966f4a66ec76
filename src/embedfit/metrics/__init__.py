"""Rankings, retrieval measures, significance tests and results. This package does not depend on any model."""
