"""Wrong compiles and right ones, to score the check on."""
