"""Times a step of veRL with no model, so that what is left is veRL's Python and the data plane."""
