"""Reading a PyMC model into the structure that the numerical methods work on."""
