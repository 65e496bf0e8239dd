"""Log densities that are sums over rows of elementwise functions of affine predictors."""
