"""``--export``: a module, a package or the compile caches, tried before they are written."""
