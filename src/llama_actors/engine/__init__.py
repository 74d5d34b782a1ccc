"""What runs beside the weights, on decode threads. It knows nothing of event loops."""
