"""A trainer class in a package, which is run by -m."""
