"""A trainer's side of an update: it offers the weights, and tells servers over HTTP to pull."""
