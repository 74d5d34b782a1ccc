"""A request's life in the application's process, from its options to its one ending."""
