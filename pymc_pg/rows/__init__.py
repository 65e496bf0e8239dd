"""The interface of a likelihood, and passes over the rows of the data."""
