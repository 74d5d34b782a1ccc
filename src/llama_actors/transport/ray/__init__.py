"""A host in an actor on a Ray cluster. Ray itself is imported only when one is started."""
