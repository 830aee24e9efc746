"""From a file or an object to a `Table` of named columns."""
