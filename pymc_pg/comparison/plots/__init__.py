"""The pictures of a comparison, one to a module. They load matplotlib, so import them where they are used."""
