"""The Markov transition. `plan` reads the structure of a model, and `chain` runs a schedule of `kernels` on it."""
