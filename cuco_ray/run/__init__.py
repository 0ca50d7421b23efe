"""A run from start to end. It knows no Ray: a `Pool` does its work somewhere."""
