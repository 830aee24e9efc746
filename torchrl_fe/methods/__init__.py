"""The algorithms. Each fills a Bellman table and wraps the solution in a policy."""
