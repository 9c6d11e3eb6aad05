"""Is one piece of live code a port of another? `assert_equivalent` and `migrate=` ask this."""
