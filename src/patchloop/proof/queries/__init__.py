"""Pure queries on the evidence that several rules share."""
