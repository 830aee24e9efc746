"""From a `Table` to `Rows`: which column serves which role, and what its cells hold."""
