"""What convgen tells about a model."""
