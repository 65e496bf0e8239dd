"""The Markov kernels. Each leaves its target invariant, reads its parameters, and writes the state of the chain."""
