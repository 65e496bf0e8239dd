"""Conversion of draws to the groups of a DataTree."""
