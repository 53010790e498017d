"""One file for each library that needs a rule of its own. None imports its library."""
