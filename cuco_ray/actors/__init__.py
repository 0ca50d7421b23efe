"""The pool of a run, on Ray. No other package imports Ray."""
