"""Array helpers, special functions, random variates and the scalar tape."""
