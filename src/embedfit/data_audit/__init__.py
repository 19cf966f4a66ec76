"""The data audit, which turns raw splits into datasets: deduplication, automatic splits, and the removal of leaks."""
