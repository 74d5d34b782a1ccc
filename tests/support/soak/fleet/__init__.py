"""Everything together: two worker processes on one PostgreSQL store, used over HTTP while one is killed."""
