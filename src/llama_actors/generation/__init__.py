"""A request's life in the application's process: its task, its rounds, and the replicas that compute them."""
