"""The latent Gaussian model, and the conditional distribution of its coefficients."""
