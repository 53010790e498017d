"""Models by name, with random inputs that fit them."""
