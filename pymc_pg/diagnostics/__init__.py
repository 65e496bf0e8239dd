"""Separation, identifiability and propriety of a lowered model."""
