"""The whole run: find the hot loop of a running program, account for it, and cut out its step."""
