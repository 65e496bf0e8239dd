"""The numerics of the Laplace, expectation propagation and variational fits.

=====================  ================================================================================
`target`               the interface of a posterior over hyperparameters θ and effects x
`gaussian`             the Gaussian at a mode of x, and mixtures of those at several modes
`solver`               the factor of the precision of all coefficients at once, and its derivatives
`sparse_factor`        that factor, where the sampler's own is cheap enough
`latent_objective`     Newton steps for a lowered model, with θ fixed
`dense_hessian`        Newton steps for any other model, from a dense Hessian
`quadrature`           the moments of each row under its true likelihood
`sites`                the correction of Laplace's Gaussian to those moments, and expectation propagation
`expansion_errors`     estimates of the terms that those omit
`variational`          coordinate ascent on the Jaakkola–Jordan bound
`marginal`             the density of θ, with x integrated out by any of those
`theta_mode`           a local mode of that density
`theta_search`         all its modes, from several starts
`profile`              a tabulated density of one variable
`theta_approximation`  the skewed and curved distribution of θ around each mode
`joint_theta`          the resampling of its draws by the joint density
`nested`               draws of θ, and of x given θ
`surrogate_draws`      draws of x at many θ from one Gaussian surrogate
`importance`           the importance sample that checks a fit
`batches`              the exact density at many draws at once
=====================  ================================================================================
"""
